"""The figures of a comparison."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from defcvr.reports import plots
from defcvr.reports.comparison import Comparison, Outcome
from defcvr.reports.escape import plot_label
from defcvr.reports.records import Record
from defcvr.reports.scores import cost, is_ratio
from defcvr.reports.trials import Frozen, group, is_number, numeric_grid, score, varied

_TICKS = 8


@dataclass(frozen=True)
class Plot:
    """A figure, the stem of its files and its caption."""

    name: str
    figure: Figure
    caption: str


def score_plots(comparison: Comparison) -> Iterator[Plot]:
    bars = "Bars are one standard error over seeds." if len(comparison.seeds) > 1 else "One seed."
    keys = _independent_keys(comparison.conditions, comparison.keys)
    if not keys:
        yield Plot("scores", _dots(comparison), f"Mean scores. {bars}")
        return
    levels = varied(map(dict, comparison.conditions))
    # The x axis goes to numbers if there are any, and then to the key with the most values.
    x = max(keys, key=lambda key: (all(map(is_number, levels[key])), len(levels[key])))
    others = [key for key in keys if key != x]
    if not others:
        views = [(metric, "", comparison.conditions) for metric in comparison.metrics]
        figure = _lines(comparison, x, levels[x], views, 2 if len(views) == 4 else 3)
        yield Plot("scores", figure, f"Mean scores by {comparison.label(x)}. {bars}")
        return
    facets = group(comparison.conditions, lambda one: tuple(dict(one).get(key) for key in others))
    for metric in comparison.metrics:
        views = [
            (metric, comparison.condition_label(same[0], others), same) for same in facets.values()
        ]
        figure = _lines(comparison, x, levels[x], views, min(len(levels[others[-1]]), 4))
        low, high = zip(*(axes.get_ylim() for axes in figure.axes if axes.has_data()), strict=True)
        for axes in figure.axes:
            axes.set_ylim(min(low), max(high))
        stem = "".join(char if char.isalnum() else "_" for char in metric.removeprefix("test/"))
        yield Plot(f"scores_{stem}", figure, f"{comparison.metric_label(metric)}. {bars}")


def _independent_keys(conditions: list[Frozen], keys: list[str]) -> list[str]:
    """The keys that tell conditions apart: not those that follow from the keys before them."""
    kept: list[str] = []
    distinct = 1
    for key in keys:
        count = len({tuple(dict(one).get(name) for name in [*kept, key]) for one in conditions})
        if count > distinct:
            kept, distinct = [*kept, key], count
    return kept


def _dots(comparison: Comparison) -> Figure:
    [outcomes] = comparison.outcomes.values()
    study, methods, metrics = comparison.study, comparison.methods, comparison.metrics
    names = [plot_label(comparison.label(method), 30) for method in methods]
    figure, panels = plots.panels(
        len(metrics),
        2 if len(metrics) == 4 else 3,
        (2.3, 0.2 * len(methods) + 0.3),
        left=0.3 + 0.072 * max(map(len, names)),
        bottom=0.35,
    )
    for axes, metric in zip(panels, metrics, strict=True):
        by_colour = group(
            outcomes[metric],
            lambda m: plots.GREY if m in study.references else plots.COLOURS[m in study.ours],
        )
        for colour, same in by_colour.items():
            means, errors = _means([outcomes[metric][method] for method in same])
            places = [methods.index(method) for method in same]
            axes.errorbar(means, places, xerr=errors, fmt="o", markersize=4, color=colour)
        if is_ratio(metric):
            axes.axvline(1, color=plots.GREY, linewidth=0.8, linestyle="--")
        _ticks(axes, "y", names)
        axes.set_ylim(len(methods) - 0.4, -0.6)
        axes.hlines(range(len(methods)), *axes.get_xlim(), plots.FAINT, linewidth=0.6, zorder=0)
        axes.margins(x=0)
        axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        plots.label(axes, comparison.metric_label(metric))
    return figure


def _means(outcomes: list[Outcome | None]) -> tuple[list[float], list[float]]:
    means = [outcome.mean if outcome else math.nan for outcome in outcomes]
    return means, [(outcome.error or 0) if outcome else 0 for outcome in outcomes]


def _ticks(axes: Axes, side: str, names: list[str]) -> None:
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
    comparison: Comparison,
    x: str,
    levels: list[Any],
    views: list[tuple[str, str, list[Frozen]]],
    columns: int,
) -> Figure:
    """A panel for each view: a metric, a title, and the conditions along its x axis."""
    numeric = all(is_number(level) and math.isfinite(level) for level in levels)
    names = [plot_label(comparison.value_label(level), 20) for level in levels]
    slanted = not numeric and len(names) * max(map(len, names)) > 40
    methods = comparison.methods
    figure, panels = plots.panels(
        len(views),
        columns,
        (3.0, 2.2),
        left=0.8,
        bottom=0.55 + slanted * 0.04 * max(map(len, names)),
        top=0.2 + 0.15 * max(title.count(", ") + bool(title) for _, title, _ in views),
        legend=[comparison.label(method) for method in methods],
    )
    handles = {}
    for axes, (metric, title, conditions) in zip(panels, views, strict=True):
        values = [dict(condition).get(x) for condition in conditions]
        places = np.array(values if numeric else [levels.index(v) for v in values], float)
        for index, method in enumerate(methods):
            style = plots.series_style(index)
            shift = 0.0 if numeric else (index - (len(methods) - 1) / 2) * 0.6 / len(methods)
            reference = method in comparison.study.references
            style["linestyle"] = "none" if not numeric else ":" if reference else "-"
            if reference:
                style["color"] = plots.GREY
            found = [comparison.outcomes[one][metric].get(method) for one in conditions]
            means, errors = _means(found)
            bars = axes.errorbar(places + shift, means, errors, elinewidth=0.9, **style)
            handles[comparison.label(method)] = bars.lines[0]
        if is_ratio(metric):
            axes.axhline(1, color=plots.GREY, linewidth=0.8, linestyle="--")
        if not numeric:
            slant: dict[str, Any] = {"rotation": 35, "ha": "right"} if slanted else {}
            axes.set_xticks(range(len(levels)), names, **slant)
            axes.set_xlim(-0.5, len(levels) - 0.5)
        elif len(levels) <= _TICKS:
            if levels[0] > 0 and min(np.diff(levels)) < 0.07 * (levels[-1] - levels[0]):
                axes.set_xscale("log")
                axes.minorticks_off()
            axes.set_xticks(levels, names)
        plots.label(axes, x=comparison.label(x), y=comparison.metric_label(metric))
        lines = "\n".join(plot_label(line, 44) for line in title.split(", "))
        axes.set_title(lines, loc="left", y=1, fontsize=9, color=plots.INK)
    plots.add_legend(figure, handles)
    return figure


def reliability_plots(comparison: Comparison) -> Iterator[Plot]:
    condition = comparison.conditions[len(comparison.conditions) // 2]
    curves = {}
    for method, trials in comparison.trials[condition].items():
        by_bins = group((trial.reliability for trial in trials if trial.reliability), len)
        if by_bins:
            # Tied predictions merge bins, and only curves with as many bins can be averaged.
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
    records = group(comparison.records, lambda record: record.method)
    maps = {}
    for method in comparison.methods:
        grid = numeric_grid(records[method])
        names = sorted(grid, key=lambda name: (name != "lr", name != "weight_decay"))[:2]
        if len(names) == 2:
            grid = {name: grid[name] for name in names}
            units = [trials for unit, trials in comparison.units.items() if unit[0] == method]
            excess = _excess(units, grid, comparison.study.select)
            if np.isfinite(excess).any():
                maps[method] = grid, excess
    if not maps:
        return

    everything = np.concatenate([excess.ravel() for _, excess in maps.values()])
    # The worst corners would otherwise leave one colour for all the settings that matter.
    norm = PowerNorm(0.5, 0, float(np.nanquantile(everything, 0.9)) or 1e-6)
    figure, panels = plots.panels(
        len(maps), 4, (1.85, 1.55), left=0.8, bottom=0.7, top=0.3, legend=[""]
    )
    chosen = group(comparison.chosen, lambda trial: trial.method)
    for axes, (method, (grid, excess)) in zip(panels, maps.items(), strict=True):
        (y, rows), (x, columns) = grid.items()
        mesh = axes.pcolormesh(
            np.arange(len(columns)), np.arange(len(rows)), excess, norm=norm, cmap="YlGnBu"
        )
        mesh.set(edgecolor="white", linewidth=0.5)
        axes.set_facecolor(plots.FAINT)
        for (row, column), count in Counter(
            place for trial in chosen[method] if (place := _place(trial, grid))
        ).items():
            colour = "white" if norm(excess[row, column]) > 0.55 else plots.INK
            axes.text(column, row, str(count), ha="center", va="center", size=8, color=colour)
        for side, values in (("y", rows), ("x", columns)):
            step = math.ceil(len(values) / 10)
            _ticks(axes, side, [f"{v:.3g}" * (at % step == 0) for at, v in enumerate(values)])
        style: dict[str, Any] = {"size": 8.5, "color": plots.INK, "transform": axes.transAxes}
        axes.text(0.5, -0.37, plot_label(x, 30), ha="center", **style)
        axes.text(-0.36, 0.5, plot_label(y, 24), va="center", rotation=90, **style)
        axes.spines[:].set_visible(False)
        plots.label(axes, comparison.label(method))
    width, height = figure.get_size_inches()
    strip = figure.add_axes((0.8 / width, 1 - 0.14 / height, 1.85 / width, 0.08 / height))
    bar = figure.colorbar(mesh, strip, orientation="horizontal", format="%.2g")
    bar.set_ticks([0, norm.vmax / 4, norm.vmax])  # type: ignore[operator, list-item]
    bar.ax.tick_params(labelsize=7.5, length=2, pad=1, color=plots.GREY, labelcolor=plots.INK)
    bar.ax.spines[:].set_visible(False)
    caption = (
        f"How far {comparison.study.select} falls short of each seed's best, on average, with "
        "other settings at their best; pale is good, and grey has no result. Numbers count how "
        "often a cell was chosen."
    )
    yield Plot("tuning", figure, caption)


def _place(trial: Record, grid: dict[str, list[float]]) -> tuple[int, ...] | None:
    try:
        return tuple(values.index(trial.settings[name]) for name, values in grid.items())  # type: ignore[arg-type]
    except (KeyError, ValueError):
        return None


def _excess(units: list[list[Record]], grid: dict[str, list[float]], select: str) -> np.ndarray:
    """Measured from each seed's best, so that a cell that lacks some seeds stays comparable."""
    costs = np.full((len(units), *map(len, grid.values())), np.nan)
    for unit, trials in enumerate(units):
        for trial in trials:
            if (value := score(trial, select)) is not None and (place := _place(trial, grid)):
                costs[unit, *place] = np.fmin(costs[unit, *place], cost(select, value))
    excess = np.ma.masked_invalid(costs - np.fmin.reduce(costs, axis=(1, 2), keepdims=True))
    return excess.mean(axis=0).filled(np.nan)
