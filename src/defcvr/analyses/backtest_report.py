"""The page of a backtest."""

from typing import TYPE_CHECKING

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from defcvr.reports import plots
from defcvr.reports.page import Page
from defcvr.reports.tables import ReportTable

if TYPE_CHECKING:
    from defcvr.analyses.backtest import Backtest

_MOST_SEGMENTS = 30


def page(backtest: "Backtest") -> Page:
    report = Page("Backtest of a delay correction", backtest.notes[0])
    report.callout(backtest.verdict())
    report.table(standings(backtest))
    report.bullets(backtest.notes[1:])
    report.heading("By cut-off")
    report.figure(_plot(backtest), "Each method on the clicks that followed each cut-off.")
    report.heading("Calibration")
    report.figure(
        plots.reliability_plot({name: s.reliability for name, s in backtest.standings.items()}),
        "Each point is a tenth of the test clicks. Above the diagonal, predictions are too low.",
    )
    report.table(_segments(backtest))
    return report


def standings(backtest: "Backtest") -> ReportTable:
    chosen = backtest.methods[0]
    columns = ["Method", "Cut-offs", "Log loss", f"Above {chosen}", "Predicted / actual"]
    rows = [
        [name, s.cutoffs, s.log_loss, None if name == chosen else s.excess, s.calibration]
        for name, s in backtest.standings.items()
    ]
    return ReportTable(
        columns,
        rows,
        note="delay=none ignores the delay; delay=mature trains only on clicks older than the "
        "window. Brackets hold 95% bootstrap intervals over the test clicks. Each difference in "
        "log loss is on the same clicks.",
        formats=dict(zip(columns[2:], (".4f", "+.2%", ".3f"), strict=True)),
    )


def _plot(backtest: "Backtest") -> Figure:
    scores = {(row["method"], row["cutoff"]): row for row in backtest.table.to_pylist()}
    cutoffs, names = list(dict.fromkeys(cutoff for _, cutoff in scores)), list(backtest.standings)

    def series(name: str, metric: str) -> np.ndarray:
        return np.array([scores.get((name, c), {}).get(metric) for c in cutoffs], float)

    figure, (first, second) = plots.panels(2, size=(3.7, 2.4), bottom=0.75, legend=names)
    handles = {}
    for index, name in enumerate(names):
        excess = series(name, "test/log_loss") / series(names[0], "test/log_loss") - 1
        handles[name] = first.plot(excess, **plots.series_style(index))
        second.plot(series(name, "test/calibration_ratio"), **plots.series_style(index))
    first.yaxis.set_major_formatter(PercentFormatter(1))
    second.axhline(1, color=plots.GREY, linewidth=0.8, linestyle="--")
    ticks = range(0, len(cutoffs), len(cutoffs) // 7 + 1)
    for axes, title in ((first, f"Log loss above {names[0]}"), (second, "Predicted / actual")):
        axes.set_xticks(ticks, [cutoffs[at] for at in ticks], rotation=25, ha="right")
        plots.label(axes, title)
    plots.add_legend(figure, handles)
    return figure


def _segments(backtest: "Backtest") -> ReportTable:
    rows = backtest.segments.to_pylist()
    ratio = {(row["method"], row["segment"]): row["calibration_ratio"] for row in rows}
    own, names = [r for r in rows if r["method"] == backtest.methods[0]], list(backtest.standings)
    shown = [
        [r["segment"], r["clicks"], r["actual"], *(ratio.get((n, r["segment"])) for n in names)]
        for r in own[:_MOST_SEGMENTS]
    ]
    rest = f" The largest {len(shown)} of {len(own):,}; segments.csv has them all."
    return ReportTable(
        [backtest.by or "Click date", "Clicks", "Conversions", *names],
        shown,
        caption=f"Predicted / actual by {backtest.by or 'click date'}",
        note="Chance alone moves a ratio by about one over the root of the conversions."
        + rest * (len(own) > len(shown)),
        formats={"Conversions": ",.0f"} | dict.fromkeys(names, ".2f"),
    )
