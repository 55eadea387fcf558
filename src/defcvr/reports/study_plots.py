"""The figures of a comparison."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from polars import col

from defcvr.reports import plots
from defcvr.reports.comparison import Comparison
from defcvr.reports.escape import plot_label
from defcvr.reports.metric_names import cost, is_ratio
from defcvr.reports.tables import is_number
from defcvr.reports.trials import group_by, numeric_grid, score, varied

_MOST_TICKS = 8
"""Up to this many values of a numeric condition each get a tick."""
_CROWDED = 0.07
"""Ticks closer than this share of the axis would overlap, so the axis turns logarithmic."""


@dataclass(frozen=True)
class Plot:
    """A figure, the stem of its files and its caption."""

    name: str
    figure: Figure
    caption: str


def score_plots(comparison: Comparison) -> Iterator[Plot]:
    """Dots by method without conditions, lines along one key, and small multiples for more."""
    bars = "Bars are one standard error over seeds." if len(comparison.seeds) > 1 else "One seed."
    conditions, keys = comparison.conditions, _independent_keys(comparison)
    if not keys:
        yield Plot("scores", _dots(comparison), f"Mean scores. {bars}")
        return
    levels = varied(conditions)
    # The x axis goes to numbers if there are any, and then to the key with the most values.
    x = max(keys, key=lambda key: (all(map(is_number, levels[key])), len(levels[key])))
    others = [key for key in keys if key != x]
    if not others:
        parts = [("", part) for part in comparison.outcomes.partition_by("metric")]
        figure = _lines(comparison, x, parts, 2 if len(parts) == 4 else 3)
        yield Plot("scores", figure, f"Mean scores by {comparison.label(x)}. {bars}")
        return
    titles = [comparison.condition_label({k: c[k] for k in others if k in c}) for c in conditions]
    titled = comparison.outcomes.with_columns(title=pl.lit(pl.Series(titles)).gather("condition"))
    for (metric,), outcomes in titled.group_by("metric", maintain_order=True):
        parts = [(part["title"][0], part) for part in outcomes.partition_by("title")]
        figure = _lines(comparison, x, parts, min(len(levels[others[-1]]), 4))
        limits = np.array([axes.get_ylim() for axes in figure.axes])
        for axes in figure.axes:
            axes.set_ylim(limits.min(), limits.max())
        stem = "".join(char if char.isalnum() else "_" for char in metric.removeprefix("test/"))
        yield Plot(f"scores_{stem}", figure, f"{comparison.metric_label(metric)}. {bars}")


def _independent_keys(comparison: Comparison) -> list[str]:
    """The keys that tell conditions apart: not those that follow from the keys before them."""

    def distinct(keys: list[str]) -> int:
        return len({tuple(map(condition.get, keys)) for condition in comparison.conditions})

    keys = comparison.keys
    return [key for at, key in enumerate(keys) if distinct(keys[: at + 1]) > distinct(keys[:at])]


def _dots(comparison: Comparison) -> Figure:
    """A panel for each metric, with a row for each method."""
    study, methods, metrics = comparison.study, comparison.methods, comparison.metrics
    names = [plot_label(comparison.label(method), 30) for method in methods]
    colours = [
        plots.GREY if m in study.references else plots.COLOURS[m in study.ours] for m in methods
    ]
    figure, panels = plots.panels(
        len(metrics),
        2 if len(metrics) == 4 else 3,
        (2.3, 0.2 * len(methods) + 0.3),
        left=0.3 + 0.072 * max(map(len, names)),
        bottom=0.35,
    )
    for axes, metric in zip(panels, metrics, strict=True):
        dots = comparison.outcomes.filter(metric=metric).with_row_index("row")
        dots = dots.with_columns(col("error").fill_null(0), colour=pl.Series(colours))
        for same in dots.drop_nulls("mean").partition_by("colour"):
            x, y, error = same.select("mean", "row", "error").to_numpy().T
            axes.errorbar(x, y, xerr=error, fmt="o", markersize=4, color=same["colour"][0])
        if is_ratio(metric):
            axes.axvline(1, **plots.GUIDE)
        _name_places(axes, "y", names)
        axes.set_ylim(len(methods) - 0.4, -0.6)
        axes.hlines(range(len(methods)), *axes.get_xlim(), plots.FAINT, linewidth=0.6, zorder=0)
        axes.margins(x=0)
        axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        plots.label(axes, comparison.metric_label(metric))
    return figure


def _name_places(axes: Axes, side: str, names: list[str]) -> None:
    """Names the places 0, 1, ... along a side. Bare text draws several times faster than ticks."""
    style: dict[str, Any] = {"size": 8, "color": plots.INK, "ha": "right"}
    gap = 0.05 * axes.figure.dpi
    if side == "y":
        style |= {"transform": axes.get_yaxis_transform(), "va": "center"}
    else:
        style |= {"transform": axes.get_xaxis_transform(), "va": "top", "rotation": 40}
    for place, name in enumerate(names):
        x, y = (-gap / axes.bbox.width, place) if side == "y" else (place, -gap / axes.bbox.height)
        axes.text(x, y, name, rotation_mode="anchor", **style)
    (axes.yaxis if side == "y" else axes.xaxis).set_visible(False)


def _lines(
    comparison: Comparison, x: str, parts: list[tuple[str, pl.DataFrame]], columns: int
) -> Figure:
    """Each method against the key `x`, in a panel per part: a title and a metric's outcomes."""
    methods, levels = comparison.methods, varied(comparison.conditions)[x]
    numeric = all(is_number(level) and math.isfinite(level) for level in levels)
    values = [condition.get(x) for condition in comparison.conditions]
    places = np.array(values if numeric else [levels.index(value) for value in values], float)
    names = [plot_label(comparison.value_label(level), 20) for level in levels]
    slanted = not numeric and len(names) * max(map(len, names)) > 40
    figure, panels = plots.panels(
        len(parts),
        columns,
        (3.0, 2.2),
        left=0.8,
        bottom=0.55 + (0.04 * max(map(len, names)) if slanted else 0),
        top=0.2 + 0.15 * max(len(title.split(", ")) if title else 0 for title, _ in parts),
        legend=[comparison.label(method) for method in methods],
    )
    handles = {}
    for axes, (title, outcomes) in zip(panels, parts, strict=True):
        for index, own in enumerate(outcomes.partition_by("method")):
            style, where = plots.series_style(index), places[own["condition"].to_numpy()]
            if methods[index] in comparison.study.references:
                style |= {"color": plots.GREY, "linestyle": ":"}
            if not numeric:  # Points side by side, with no line between them.
                style["linestyle"] = "none"
                where += (index - (len(methods) - 1) / 2) * 0.6 / len(methods)
            mean, error = own["mean"].to_numpy(), own["error"].fill_null(0).to_numpy()
            bars = axes.errorbar(where, mean, error, elinewidth=0.9, **style)
            handles[comparison.label(methods[index])] = bars.lines[0]
        if is_ratio(metric := outcomes["metric"][0]):
            axes.axhline(1, **plots.GUIDE)
        if not numeric:
            slant: dict[str, Any] = {"rotation": 35, "ha": "right"} if slanted else {}
            axes.set_xticks(range(len(levels)), names, **slant)
            axes.set_xlim(-0.5, len(levels) - 0.5)
        elif len(levels) <= _MOST_TICKS:
            if levels[0] > 0 and min(np.diff(levels)) < _CROWDED * (levels[-1] - levels[0]):
                axes.set_xscale("log")
                axes.minorticks_off()
            axes.set_xticks(levels, names)
        plots.label(axes, x=comparison.label(x), y=comparison.metric_label(metric))
        lines = "\n".join(plot_label(line, 44) for line in title.split(", "))
        axes.set_title(lines, loc="left", y=1, fontsize=9, color=plots.INK)
    plots.add_legend(figure, handles)
    return figure


def reliability_plots(comparison: Comparison) -> Iterator[Plot]:
    """One diagram, at the middle condition."""
    condition = comparison.conditions[len(comparison.conditions) // 2]
    tested = [trial for trial in comparison.chosen_under(condition) if trial.reliability]
    curves = {}
    for method, trials in group_by(tested, lambda trial: trial.method).items():
        # Tied predictions merge bins, and only curves with as many bins can be averaged.
        by_bins = group_by((trial.reliability for trial in trials), len)
        curves[comparison.label(method)] = np.mean(max(by_bins.values(), key=len), axis=0)
    if curves:
        caption = (
            "Test rows in bins of equal size by predicted rate, averaged over seeds. "
            "Points above the diagonal are predicted too low."
        )
        caption += f" At {comparison.condition_label(condition)}." if condition else ""
        yield Plot("reliability", plots.reliability_plot(curves), caption)


def tuning_plots(comparison: Comparison) -> Iterator[Plot]:
    """Heat maps over two settings, learning rate and weight decay where both were varied."""
    maps = {}
    for method in comparison.methods:
        grid = numeric_grid(record for record in comparison.records if record.method == method)
        names = sorted(grid, key=lambda name: (name != "lr", name != "weight_decay"))[:2]
        grid = {name: grid[name] for name in names}
        if len(grid) == 2 and len(cells := _grid_cells(comparison, method, grid)):
            maps[method] = grid, cells
    if not maps:
        return

    shortfalls = np.concatenate([cells["shortfall"].to_numpy() for _, cells in maps.values()])
    # The worst corners would otherwise leave one colour for all the settings that matter.
    darkest = float(np.quantile(shortfalls, 0.9)) or 1e-6
    norm = PowerNorm(0.5, 0, darkest)
    figure, panels = plots.panels(
        len(maps), 4, (1.85, 1.55), left=0.8, bottom=0.7, top=0.3, legend=[""]
    )
    for axes, (method, (grid, cells)) in zip(panels, maps.items(), strict=True):
        _heat_map(axes, grid, cells, norm)
        plots.label(axes, comparison.label(method))
    width, height = figure.get_size_inches()
    strip = figure.add_axes((0.8 / width, 1 - 0.14 / height, 1.85 / width, 0.08 / height))
    bar = figure.colorbar(panels[0].collections[0], strip, orientation="horizontal", format="%.2g")
    bar.set_ticks([0, darkest / 4, darkest])
    bar.ax.tick_params(labelsize=7.5, length=2, pad=1, color=plots.GREY, labelcolor=plots.INK)
    bar.ax.spines[:].set_visible(False)
    caption = (
        f"How far {comparison.study.select} falls short of each seed's best, on average, with "
        "other settings at their best; pale is good, and grey has no result. Numbers count how "
        "often a cell was chosen."
    )
    yield Plot("tuning", figure, caption)


def _grid_cells(comparison: Comparison, method: str, grid: dict[str, list[Any]]) -> pl.DataFrame:
    """For each `row` and `column` with a result: the mean `shortfall`, and how often `chosen`.

    The shortfall is from each seed's best, so that a cell that lacks some seeds stays comparable.
    """
    select, rows = comparison.study.select, []
    for search, (trials, best) in enumerate(comparison.searches):
        for trial in trials:
            on_grid = all(trial.settings.get(name) in values for name, values in grid.items())
            if trial.method == method and on_grid and (value := score(trial, select)) is not None:
                place = [values.index(trial.settings[name]) for name, values in grid.items()]
                rows.append((search, *place, cost(select, value), trial in best))
    schema = {"search": int, "row": int, "column": int, "cost": float, "chosen": bool}
    return (
        pl.DataFrame(rows, schema, orient="row")
        .group_by("search", "row", "column", maintain_order=True)
        .agg(col("cost").min(), col("chosen").any())
        .with_columns(shortfall=col("cost") - col("cost").min().over("search"))
        .group_by("row", "column", maintain_order=True)
        .agg(col("shortfall").mean(), col("chosen").sum())
    )


def _heat_map(axes: Axes, grid: dict[str, list[Any]], cells: pl.DataFrame, norm: PowerNorm) -> None:
    (y, rows), (x, columns) = grid.items()
    image = np.full((len(rows), len(columns)), np.nan)
    for row, column, shortfall, chosen in cells.rows():
        image[row, column] = shortfall
        if chosen:
            colour = "white" if norm(shortfall) > 0.55 else plots.INK
            axes.text(column, row, str(chosen), ha="center", va="center", size=8, color=colour)
    mesh = axes.pcolormesh(range(len(columns)), range(len(rows)), image, norm=norm, cmap="YlGnBu")
    mesh.set(edgecolor="white", linewidth=0.5)
    axes.set_facecolor(plots.FAINT)
    for side, values in (("y", rows), ("x", columns)):
        step = math.ceil(len(values) / 10)
        _name_places(axes, side, ["" if at % step else f"{v:.3g}" for at, v in enumerate(values)])
    style: dict[str, Any] = {"size": 8.5, "color": plots.INK, "transform": axes.transAxes}
    axes.text(0.5, -0.37, plot_label(x, 30), ha="center", **style)
    axes.text(-0.36, 0.5, plot_label(y, 24), va="center", rotation=90, **style)
    axes.spines[:].set_visible(False)
