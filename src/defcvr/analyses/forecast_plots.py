"""The figure of a forecast."""

from typing import Any

import numpy as np
import pyarrow as pa
from matplotlib.figure import Figure

from defcvr.data.table import Floats
from defcvr.reports import plots
from defcvr.reports.escape import plot_label


def totals_plot(table: pa.Table, actual: Floats, daily: bool) -> Figure:
    """A bar for each row of a `Forecast.table`, with a dot at its `actual` total unless NaN."""
    labels, _, observed, expected, lower, upper = map(np.asarray, table)
    places = np.arange(len(table))
    names = ["Observed", "Still to come"]
    if not np.isnan(actual).all():
        names.append("What then came")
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
