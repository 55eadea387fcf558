"""The page of a forecast."""

from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.figure import Figure

from defcvr.cohorts import COVERAGE
from defcvr.reports import plots
from defcvr.reports.escape import plot_label
from defcvr.reports.page import Page
from defcvr.reports.tables import ReportTable

if TYPE_CHECKING:
    from defcvr.analyses.forecast import Forecast

_MOST_DAYS, _MOST_BARS, _MOST_ROWS = 120, 20, 40


def page(forecast: "Forecast") -> Page:
    report = Page("Forecast of conversions", forecast.notes[0])
    report.callout(forecast.verdict())
    for warning in forecast.warnings:
        report.callout(warning, warning=True)
    for sentence in forecast.hindsight():
        report.paragraph(sentence)
    report.heading(f"By {forecast.by or 'click date'}")
    report.figure(
        _plot(forecast),
        f"Conversions within the window. The whiskers are {COVERAGE:.0%} intervals of each total.",
    )
    report.table(groups(forecast, _MOST_ROWS))
    report.heading("What was read")
    report.bullets(forecast.notes)
    return report


def _shown(forecast: "Forecast", most: int) -> np.ndarray:
    """The latest days, or the groups with the most conversions."""
    if forecast.by is None:
        return np.arange(len(forecast.table))[-most:]
    return np.argsort(-np.asarray(forecast.table["expected"]), kind="stable")[:most]


def groups(forecast: "Forecast", most: int) -> ReportTable:
    chosen = _shown(forecast, most)
    names = [forecast.by or "Click date", "Clicks", "Observed", "Expected", "Lower", "Upper"]
    rows = [list(row.values()) for row in forecast.table.take(chosen).to_pylist()]
    if not np.isnan(forecast.actual).all():
        names.append("Then came to")
        rows = [[*row, actual] for row, actual in zip(rows, forecast.actual[chosen], strict=True)]
    note = (
        f"The {'largest' if forecast.by else 'latest'} {most} of {len(forecast.table):,}; "
        "forecast.csv has them all."
    )
    formats = dict.fromkeys(names[1:], ",.0f") | {"Expected": ",.1f"}
    return ReportTable(names, rows, note=note * (len(forecast.table) > most), formats=formats)


def _plot(forecast: "Forecast") -> Figure:
    daily = forecast.by is None
    chosen = _shown(forecast, _MOST_DAYS if daily else _MOST_BARS)
    labels, _, observed, expected, lower, upper = map(np.asarray, forecast.table.take(chosen))
    places, actual = np.arange(len(chosen)), forecast.actual[chosen]
    names = ["Observed", "Still to come", *["What then came"] * (not np.isnan(actual).all())]
    figure, [axes] = plots.panels(
        size=(8.3, 2.8), top=0.1, bottom=0.55 if daily else 1.2, legend=names
    )
    handles = [
        axes.bar(places, observed, color=plots.COLOURS[0]),
        axes.bar(places, expected - observed, bottom=observed, color=plots.COLOURS[5], alpha=0.6),
        axes.plot(places, actual, ".", color=plots.COLOURS[1], markersize=5, zorder=4),
    ]
    axes.vlines(places, lower, upper, color=plots.INK, linewidth=0.9)
    ticks = places[:: -(len(places) // 8 + 1)] if daily else places
    slant: dict[str, Any] = {} if daily else {"rotation": 40, "ha": "right"}
    axes.set_xticks(ticks, [plot_label(text, 18) for text in labels[ticks]], **slant)
    axes.margins(x=0.03 if daily else 0.01)
    plots.label(axes, x="Click date" if daily else "", y="Conversions")
    plots.add_legend(figure, dict(zip(names, handles, strict=False)))
    return figure
