"""The figures of an audit."""

import numpy as np
import pyarrow as pa
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator, PercentFormatter

from defcvr.analyses.arrivals import Arrivals
from defcvr.data.times import DAY, TimeAxis
from defcvr.reports import plots

_WIDE = (8.3, 2.3)
_MOST_POINTS = 120


def _periods(days: np.ndarray) -> tuple[np.ndarray, int]:
    """A period for each day, and its width: whole weeks up to the last day if days are many."""
    weeks = -(-len(days) // (7 * _MOST_POINTS))
    width = 7 * weeks if len(days) > _MOST_POINTS else 1
    return np.unique(-((days[-1] - days) // width), return_inverse=True)[1], width


def _date_axis(axes: Axes, axis: TimeAxis) -> None:
    axes.xaxis.set_major_locator(MaxNLocator(7, integer=True, min_n_ticks=1))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda day, _: axis.spell(round(day) * DAY)))
    axes.margins(x=0.01)


def rate_plot(by_day: pa.Table, axis: TimeAxis, overall_rate: float) -> tuple[Figure, int]:
    """The raw and the corrected rate by click date, and how many days each point covers."""
    days, clicks = (np.asarray(by_day[name]) for name in ("day", "clicks"))
    period, width = _periods(days)
    middle = np.bincount(period, days) / np.bincount(period)
    raw, corrected, lower, upper = (
        np.bincount(period, clicks * np.nan_to_num(np.asarray(by_day[name])))
        / np.maximum(np.bincount(period, clicks), 1e-300)
        for name in ("raw_cvr", "corrected_cvr", "corrected_lower", "corrected_upper")
    )
    names = ("Raw", "Corrected for the delay")
    figure, [axes] = plots.panels(size=_WIDE, top=0.1, legend=names)
    axes.fill_between(middle, lower, upper, color=plots.COLOURS[0], alpha=0.15, linewidth=0)
    lines = [
        axes.plot(middle, rate, ".-", color=plots.COLOURS[index], linewidth=1.4, markersize=5)
        for index, rate in ((1, raw), (0, corrected))
    ]
    highest = max(1.3 * np.quantile(corrected, 0.95), 1.5 * overall_rate)
    axes.set_ylim(0, min(highest, 1.02))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    _date_axis(axes, axis)
    plots.label(axes, x="Click date", y="Conversion rate")
    plots.add_legend(figure, dict(zip(names, lines, strict=True)))
    return figure, width


def arrivals_plot(arrivals: Arrivals, axis: TimeAxis) -> tuple[Figure, int]:
    """Conversions by the date they happened, and how many days each step covers."""
    days = arrivals.first + np.arange(len(arrivals.recorded))
    period, width = _periods(days)
    sizes = np.bincount(period)
    edges = arrivals.first + np.append(0, np.cumsum(sizes))
    recorded, expected = (
        np.bincount(period, counts) / sizes for counts in (arrivals.recorded, arrivals.expected)
    )
    names = ("Recorded", "Expected")
    figure, [axes] = plots.panels(size=_WIDE, top=0.1, legend=names)
    handles = [
        axes.stairs(recorded, edges, fill=True, color=plots.COLOURS[0], alpha=0.85),
        axes.stairs(expected, edges, baseline=None, color=plots.INK, linewidth=1.2),
    ]
    for gap in arrivals.gaps():
        span = arrivals.first + gap.start, arrivals.first + gap.stop
        axes.axvspan(*span, color=plots.COLOURS[1], alpha=0.15, linewidth=0, zorder=0)
    _date_axis(axes, axis)
    plots.label(axes, x="Conversion date", y="Conversions a day")
    plots.add_legend(figure, dict(zip(names, handles, strict=True)))
    return figure, width
