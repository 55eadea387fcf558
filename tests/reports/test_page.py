import math
import re
from concurrent.futures import ThreadPoolExecutor
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest

from defcvr.data.curve import DelayCurve
from defcvr.data.table import Clock
from defcvr.reports import plots
from defcvr.reports.page import Page
from defcvr.reports.tables import ReportTable
from defcvr.terminal import one_line


def texts(figure):
    root = ElementTree.fromstring(plots.render(figure, "svg"))
    return {(element.text or "").strip() for element in root.findall(".//{*}text")}


def test_page_is_self_contained_and_inert(tmp_path):
    attack = '"><script src="http://example.invalid/x.js"></script>'
    page = Page(attack, attack)
    for add in (page.heading, page.paragraph, page.note, page.callout):
        add(attack)
    page.bullets([attack])
    page.table(ReportTable([attack], [[attack]], attack, attack))
    page.figure(plots.reliability_plot({attack: [(0.1, 0.2)]}), attack)
    page.write(tmp_path / "report.html")

    markup = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "<script" not in markup
    assert re.findall(r'(?:src|href)="(\w+):', markup) == ["data"]
    assert [path.name for path in tmp_path.iterdir()] == ["report.html"]


def test_labels_stay_text(awkward):
    expected = {one_line(name).strip() for name in awkward}
    assert expected <= texts(plots.reliability_plot({name: [(0.1, 0.2)] for name in awkward}))

    figure, [axes] = plots.panels(legend=awkward)
    plots.add_legend(figure, {name: axes.plot([0, 1]) for name in awkward})
    plots.label(axes, "$t$", "$u$", "$v$")
    assert expected | {"$t$", "$u$", "$v$"} <= texts(figure)
    assert plots.render(figure, "png").startswith(b"\x89PNG")


def test_reliability_fills_the_panel_at_low_rates():
    [axes] = plots.reliability_plot({"a": [(0.01, 0.012), (0.03, 0.02)]}).axes
    assert axes.lines[1].get_xydata().tolist() == [[0.01, 0.012], [0.03, 0.02]]
    assert 0.03 < axes.get_xlim()[1] < 0.04


@pytest.mark.parametrize(
    ("clock", "end", "unit"),
    [(Clock(30), 30, "days"), (Clock(6, 1), 7, "days"), (Clock(1), 1, "hours")],
)
def test_delay_density_integrates_to_one(clock, end, unit):
    curve = DelayCurve(clock, (0, end / 7, end), (0, 0.6, 1), end)
    first, _ = plots.delay_plot(curve).axes
    density, edges, _ = first.patches[0].get_data()
    assert density @ np.diff(edges) == pytest.approx(1)
    assert np.diff(edges).min() >= clock.resolution
    assert first.get_xlabel() == f"Delay ({unit})"


@pytest.mark.parametrize(("follow_up", "marked"), [(10, True), (40, False)])
def test_delay_plot_marks_what_is_extrapolated(follow_up, marked):
    curve = DelayCurve(Clock(math.inf), (0, 10, 40), (0, 0.8, 1), follow_up)
    assert ("extrapolated" in texts(plots.delay_plot(curve))) == marked


def test_drawing_is_repeatable_across_threads_and_leaves_no_settings():
    def draw(_):
        return plots.render(plots.reliability_plot({"a": [(0.1, 0.2), (0.4, 0.3)]}), "pdf")

    before = matplotlib.rcParams["pdf.fonttype"]
    with ThreadPoolExecutor(3) as pool:
        [only] = set(pool.map(draw, range(3)))
    assert b"/Type3" not in only
    assert matplotlib.rcParams["pdf.fonttype"] == before
