"""Builds the tables, figures and page of a sweep or study from its folder."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from defcvr.errors import DefcvrError
from defcvr.reports import escape, plots, study_plots, study_tables
from defcvr.reports.comparison import Comparison
from defcvr.reports.page import Page
from defcvr.reports.records import RECORDS_FILE, Study, read_records, read_study
from defcvr.reports.study_plots import Plot
from defcvr.reports.tables import ReportTable
from defcvr.reports.trials import group_by
from defcvr.system.files import write_text
from defcvr.system.folders import replacing
from defcvr.terminal import one_line

REPORT_FILES = ("report.html", "results.csv", "tests.csv", "table.md", "table.tex")
_FEW_ROWS = 30
"""Rows up to which further tables are printed, and the tests are listed on the page."""


@dataclass(frozen=True)
class Report:
    """What `build_report` wrote.

    Attributes:
        text: The scores and any warnings, for a terminal.
        results: The rows of `results.csv`.
        tables: The tables of `table.md` and `table.tex`.
        figures: The PNG files. Each has a PDF beside it.
        page: The path of `report.html`.
        warnings: What is missing or failed.
    """

    study: Study
    text: str
    results: ReportTable
    tables: list[ReportTable]
    figures: list[Path]
    page: Path
    warnings: list[str]


def build_report(
    folder: Path | str, output: Path | str | None = None, study: Study | None = None
) -> Report:
    """Reports on the records below `folder`, into `output` or else `folder` itself.

    Args:
        study: In place of the one that is stored in `folder`.
    """
    folder = Path(folder)
    output = Path(output or folder).expanduser()
    records = read_records(folder)
    if not records:
        raise DefcvrError(
            f"There is no {RECORDS_FILE} in or below {folder}. "
            "Give the folder of a sweep or study in which at least one job has finished."
        )
    study = study or read_study(folder) or Study(name=folder.resolve().name)
    comparison = Comparison(records, study)

    results, tests = study_tables.results_table(comparison), study_tables.tests_table(comparison)
    tables = [
        study_tables.intervals_table(comparison),  # The headline of a study that has them.
        *study_tables.score_tables(comparison),
        study_tables.published_table(comparison),
    ]
    tables = [table for table in tables if table.rows]
    warnings = comparison.warnings()
    caveats = [*warnings, *_skipped(comparison)]
    remarks = [*caveats, study.credit] if study.credit else caveats
    markdown = [table.markdown() for table in tables] + [f"{escape.markdown(r)}\n" for r in remarks]
    comments = "".join(f"% {one_line(remark)}\n" for remark in remarks)
    page, drawn = _page(comparison, warnings, tables, tests)
    with replacing(output, "report") as staged:
        write_text(staged / "results.csv", results.csv())
        write_text(staged / "tests.csv", tests.csv())
        write_text(staged / "table.md", "\n".join(markdown))
        write_text(staged / "table.tex", comments + "\n".join(table.latex() for table in tables))
        (staged / "figures").mkdir()
        for plot, kind in product(drawn, ("png", "pdf")):
            (staged / f"figures/{plot.name}.{kind}").write_bytes(plots.render(plot.figure, kind))
        page.write(staged / "report.html")

    printed = tables if sum(len(table.rows) for table in tables) <= _FEW_ROWS else tables[:1]
    parts = [*(table.text() for table in printed), "\n".join(map(one_line, caveats))]
    figures = [output / f"figures/{plot.name}.png" for plot in drawn]
    text = "\n\n".join(filter(None, parts))
    return Report(study, text, results, tables, figures, output / "report.html", warnings)


def _skipped(comparison: Comparison) -> list[str]:
    skipped = comparison.study.skipped
    return [
        f"Skipped {', '.join(map(comparison.label, methods))}: {reason}"
        for reason, methods in group_by(skipped, lambda method: skipped[method]).items()
    ]


def _page(
    comparison: Comparison, warnings: list[str], tables: list[ReportTable], tests: ReportTable
) -> tuple[Page, list[Plot]]:
    """The page, and the figures on it."""
    study = comparison.study
    page = Page(study.name or "Comparison", study.description)
    drawn: list[Plot] = []

    def section(heading: str, tables: list[ReportTable], plotted: Iterable[Plot] = ()) -> None:
        tables, figures = [table for table in tables if table.rows], list(plotted)
        if tables or figures:
            page.heading(heading)
        for table in tables:
            page.table(table)
        for plot in figures:
            page.figure(plot.figure, plot.caption)
        drawn.extend(figures)

    for warning in warnings:
        page.callout(warning, warning=True)
    # With conditions there is a table per metric, and the figures say more at a glance.
    leading = len(tables)
    if len(comparison.conditions) > 1:
        leading = 1 if study.intervals else 0
    section("Results", tables[:leading], study_plots.score_plots(comparison))
    section("Tables", tables[leading:])
    page.bullets([*study.notes, *_skipped(comparison)])
    if len(tests.rows) <= _FEW_ROWS:
        section("Paired tests", [tests])
    section("Calibration", [], study_plots.reliability_plots(comparison))
    if study.curve:
        caption = "The delay from click to conversion, corrected for censoring."
        section("Delay", [], [Plot("delay", plots.delay_plot(study.curve), caption)])
    section("Tuning", [study_tables.tuning_table(comparison)], study_plots.tuning_plots(comparison))
    section("Protocol", [study_tables.protocol_table(comparison)])
    page.note(study.credit)
    return page, drawn
