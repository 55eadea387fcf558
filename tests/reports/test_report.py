import csv
from itertools import product

import numpy as np
import pytest

from defcvr.data.curve import DelayCurve
from defcvr.data.table import Clock
from defcvr.errors import DefcvrError
from defcvr.reports import study_plots
from defcvr.reports.comparison import Comparison
from defcvr.reports.records import Interval, Study, write_records, write_study
from defcvr.reports.report import build_report

LABEL = r"<script>$\x$ 50%_é|"


@pytest.fixture(scope="module")
def report(tmp_path_factory, trial):
    folder = tmp_path_factory.mktemp("study")
    random = np.random.default_rng(0)
    for job, (method, seed) in enumerate(product(["oracle", "=new", "mf"], range(3))):
        auc = 0.6 + 0.1 * (method != "mf") + random.normal(0, 0.001)
        fields = {"reliability": [(0.1, 0.2), (0.5, 0.6)]}
        stack = [
            trial(method, seed, lr + decay, lr=lr, weight_decay=decay)
            for lr, decay in [(0.1, 0.01), (0.2, 0.001), (0.2, 0.01)]
        ]
        stack.append(trial(method, seed, 0.1, auc, lr=0.1, weight_decay=0.001, fields=fields))
        write_records(folder / str(job), stack)
    study = Study(
        name=LABEL,
        methods=["mf", "=new"],
        labels={"=new": LABEL},
        ours=["=new"],
        published={"mf": {"test/auc": 0.652}},
        published_source="Somebody (2024)",
        skipped={"esmm": "It needs unclicked rows."},
        credit="Synthetic data",
        intervals=[Interval("mf", {}, "test/log_loss", 0.4, 0.39, 0.41)],
        curve=DelayCurve(Clock(2), (0, 1, 2), (0, 0.8, 1), 2),
    )
    write_study(folder, study)
    return build_report(folder)


def test_results_have_a_row_per_method_and_seed(report):
    with report.page.with_name("results.csv").open(newline="", encoding="utf-8") as file:
        header, *rows = csv.reader(file)
    assert header == ["method", "seed", "test/auc", "val/log_loss", "lr", "weight_decay"]
    assert [tuple(row[:2]) for row in rows] == list(product(["mf", "'=new", "oracle"], "012"))
    assert {tuple(row[3:]) for row in rows} == {("0.1", "0.1", "0.001")}


def test_all_outputs_carry_the_same_findings(report):
    page = report.page.read_text(encoding="utf-8")
    markdown = report.page.with_name("table.md").read_text(encoding="utf-8")
    for output in (report.text, page, markdown):
        for finding in ("0.652", "Somebody (2024)", "0.3900, 0.4100", "†", "unclicked rows"):
            assert finding in output
    assert "<script" not in page + markdown
    assert "Synthetic data" in page
    assert "dataset.name" in page
    assert report.warnings == []


def test_figures_are_embedded_and_saved_in_both_formats(report):
    assert [path.stem for path in report.figures] == ["scores", "reliability", "delay", "tuning"]
    assert report.page.read_text(encoding="utf-8").count("<img") == 4
    for path in report.figures:
        assert path.read_bytes().startswith(b"\x89PNG")
        assert path.with_suffix(".pdf").read_bytes().startswith(b"%PDF")


def test_the_latex_compiles(report, compile_latex):
    compile_latex(report.page.with_name("table.tex").read_text(encoding="utf-8"))


def test_a_plain_sweep_of_one_job_is_reported_elsewhere(tmp_path, trial):
    write_records(tmp_path / "sweep" / "0", [trial(auc=0.7)])
    report = build_report(tmp_path / "sweep", tmp_path / "out")
    assert report.tables[0].cells() == [["mf", "0.7000"]]
    assert report.page == tmp_path / "out" / "report.html"
    assert [path.name for path in (tmp_path / "sweep").iterdir()] == ["0"]


def test_folders_without_records_are_refused(tmp_path):
    with pytest.raises(DefcvrError, match="no folder"):
        build_report(tmp_path / "absent")
    with pytest.raises(DefcvrError, match=r"no records\.json"):
        build_report(tmp_path)


def plotted(trial, conditions):
    records = [
        trial(seed=seed, auc=at + seed / 5, fields={"condition": condition})
        for at, condition in enumerate(conditions)
        for seed in (0, 1)
    ]
    [plot] = study_plots.score_plots(Comparison(records, Study()))
    return plot.figure.axes


def test_a_numeric_condition_is_a_sorted_line_with_error_bars(trial):
    [axes] = plotted(trial, [{"ratio": 0.3}, {"ratio": 0.1}])
    line, _, [bars] = axes.containers[0]
    assert line.get_xydata() == pytest.approx(np.array([[0.1, 1.1], [0.3, 0.1]]))
    assert bars.get_segments()[0][:, 1] == pytest.approx([1.0, 1.2])


def test_keys_that_move_together_make_one_categorical_axis(trial):
    [axes] = plotted(trial, [{"kind": "weibull", "shape": 2}, {"kind": "flat", "shape": None}])
    assert [label.get_text() for label in axes.get_xticklabels()] == ["weibull", "flat"]


def test_three_keys_make_small_multiples_on_one_scale(trial):
    grid = product(["x", "y"], [1, 2], [0.1, 0.2, 0.3])
    panels = plotted(trial, [{"a": a, "b": b, "c": c} for a, b, c in grid])
    assert [axes.get_title("left") for axes in panels] == [
        f"a: {a}\nb: {b}" for a, b in product("xy", "12")
    ]
    assert {axes.get_xlabel() for axes in panels} == {"c"}
    assert len({axes.get_ylim() for axes in panels}) == 1


def test_heat_maps_show_the_shortfall_from_each_seeds_best(trial):
    records = [
        trial(seed=seed, val=seed + lr + 10 * decay + dim, lr=lr, weight_decay=decay, dim=dim)
        for seed, lr, decay, dim in product((0, 5), (1, 2), (1, 2, 3), (4, 8))
        if (seed, lr, decay) != (5, 2, 2) and (lr, decay) != (2, 3)
    ]
    [plot] = study_plots.tuning_plots(Comparison(records, Study()))
    assert plot.figure.axes[0].collections[0].get_array().tolist() == [[0, 10, 20], [1, 11, None]]
