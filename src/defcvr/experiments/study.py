"""Running a study, and handing its results to the report."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import cast

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from defcvr.data.curve import DelayCurve, estimate_curve
from defcvr.data.logs import ClickLog, ClickSource
from defcvr.data.table import Floats
from defcvr.errors import DefcvrError
from defcvr.experiments.design import REFERENCES, Plan
from defcvr.experiments.inputs import inputs_of, opened
from defcvr.experiments.jobs import PREDICTIONS_FILE, Search
from defcvr.experiments.rolling import whole
from defcvr.experiments.sweep import is_finished
from defcvr.experiments.workers import run_stacks
from defcvr.metrics.bootstrap import bootstrap
from defcvr.metrics.ranking import Ranking
from defcvr.metrics.scores import log_losses, normalized_log_loss
from defcvr.reports.records import STUDY_FILE, Interval, Study, write_study
from defcvr.reports.report import REPORT_FILES, Report, build_report
from defcvr.system.files import write_texts
from defcvr.system.folders import OutputFolder
from defcvr.system.progress import progress

_POOLED = ("test/log_loss", "test/pr_auc", "test/normalized_log_loss")


def run_study(
    plan: Plan, workers: int | None = None, files: Mapping[str, str] | None = None
) -> Report:
    """Trains what the plan's folder lacks, and writes the report there.

    Args:
        files: The text of further files to write, by their paths within the folder.
    """
    searches, inputs, files = plan.searches(), inputs_of(plan.source), files or {}
    with OutputFolder(plan.folder, "compare", (STUDY_FILE, *files), inputs) as output:
        OutputFolder(plan.folder, "report", REPORT_FILES, inputs).check()
        planned = {search.folder for search in searches}
        for folder in sorted(set(plan.folder.glob("stacks/*")) - planned):
            is_finished(folder, "")  # Another study's results would end up in this one's table.
        missing = [search for search in searches if not is_finished(search.folder, search.key())]
        for search in missing:
            search.output(inputs).check()
        if len(missing) == len(searches) and not (plan.folder / STUDY_FILE).exists():
            with output.replacing() as staged:  # An interrupted study shows how to resume it.
                write_texts(staged, files)
        study = _run(plan, searches, missing, workers)
        with output.replacing() as staged:
            write_texts(staged, files)
            write_study(staged, study)
            return build_report(plan.folder, study=study)


def _run(plan: Plan, searches: list[Search], missing: list[Search], workers: int | None) -> Study:
    design = plan.design
    refused: dict[Path, str] = {}
    with progress(f"Study {design.name}", len(missing)) as advance:
        for place, reason in run_stacks(missing, [s.experiment.training for s in missing], workers):
            if reason:
                refused[missing[place].folder] = reason
            advance()
    done = [search for search in searches if search.folder not in refused]
    ran = {search.name for search in done}
    skipped = {s.name: refused[s.folder] for s in searches if s.name not in ran}
    if ran <= set(REFERENCES) and skipped:
        name, reason = next(iter(skipped.items()))
        raise DefcvrError(f"No method of this study applies to the data. {name}: {reason}")
    published = design.published.get(plan.source.name, {})
    return Study(
        name=design.name,
        description=design.description,
        methods=plan.methods,
        labels=design.labels,
        ours=design.ours,
        select=design.select,
        metrics=design.metrics,
        published=published,
        published_source=design.published_source if published else "",
        skipped=skipped,
        credit=plan.source.credit,
        notes=design.notes,
        seeds=sorted({search.replicate for search in searches}),
        trials=sum(len(search.trials) for search in searches if search.name in ran),
        intervals=_intervals(done) if design.days else [],
        curve=_curve(plan.source) if isinstance(plan.source, ClickSource) else None,
    )


def _curve(source: ClickSource) -> DelayCurve:
    snapshot = whole(cast(ClickLog, opened(source))).snapshot
    return estimate_curve(snapshot.delay, snapshot.elapsed, snapshot.clock)


def _intervals(searches: Sequence[Search]) -> list[Interval]:
    """Each method's scores over the test rows of all rolling days together."""
    groups: dict[str, list[Search]] = {}
    for search in searches:
        if (search.folder / PREDICTIONS_FILE).exists():
            groups.setdefault(repr((search.name, search.condition)), []).append(search)
    return [interval for days in groups.values() for interval in _pooled(days)]


def _pooled(days: list[Search]) -> list[Interval]:
    table = pa.concat_tables(pq.read_table(day.folder / PREDICTIONS_FILE) for day in days)
    table = table.sort_by([("cvr", "descending")])  # Sorted once, each resample ranks quickly.
    label, cvr, constant, weight = (
        np.asarray(table[n]) for n in ("label", "cvr", "constant", "weight")
    )
    losses, baseline = log_losses(cvr, label), log_losses(constant, label)

    def scores(counts: Floats) -> Floats:
        share = counts * weight / (counts @ weight)
        area = Ranking(cvr, label, share).average_precision() if share @ label else np.nan
        loss = float(share @ losses)
        return np.array([loss, area, normalized_log_loss(loss, float(share @ baseline))])

    figures = zip(_POOLED, scores(np.ones(len(cvr))), *bootstrap(scores, len(cvr)), strict=True)
    return [Interval(days[0].name, days[0].condition, *row) for row in figures]
