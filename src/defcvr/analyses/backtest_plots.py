"""The figure of a backtest."""

import numpy as np
import pyarrow as pa
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from defcvr.reports import plots


def cutoffs_plot(table: pa.Table) -> Figure:
    """Each method at each cut-off, from `Backtest.table`, whose first method is the chosen one."""
    scores = {(row["method"], row["cutoff"]): row for row in table.to_pylist()}
    names = table["method"].unique().to_pylist()
    cutoffs = table["cutoff"].unique().to_pylist()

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
