"""What a stored model has learned: its features' effects, and how long conversions take."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pyarrow as pa
from scipy.special import expit

from defcvr.analyses.explain_effects import Background, Feature
from defcvr.analyses.result import AnalysisResult
from defcvr.analyses.stored import report_lag_of
from defcvr.data.curve import DelayCurve
from defcvr.data.encoder import Cycle
from defcvr.data.table import Floats
from defcvr.data.times import DAY, in_words
from defcvr.reports.page import Page
from defcvr.reports.tables import ReportTable
from defcvr.serving.predictor import Predictor
from defcvr.serving.profile import WINDOWS, Profile, SegmentDelay, ages, segments
from defcvr.terminal import one_line

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_NOTICEABLE = 0.02
"""An importance below this moves the odds by under 2%."""
_MOST_FEATURES, _MOST_DRAWN, _MOST_DELAYS, _MOST_SEGMENTS = 20, 6, 3, 12
_LEAST_CAPTURED = 0.005
"""A window that would capture less of all conversions is left out."""
_CHANCE, _UNRECORDED = 0.25, 200
"""The Cramér-von Mises distance between a segment's delays and all that chance gives (1 / 6, and
more where clicks are young); and the conversions that an older model's segment counts as."""
_TEXT = dict.fromkeys(("feature", "other", "value", "window", "kind"), pa.string())


@dataclass(frozen=True, repr=False)
class Explanation(AnalysisResult):
    """docs/explain.md describes the columns.

    Attributes:
        table: A row per feature, the leading first: `feature`, `kind`, `importance`, `share`.
        effects: A row per value or range: `feature`, `value`, `share`, `effect`, `cvr`, `lift`.
        interactions: A row per pair: `feature`, `other`, `importance`.
        delays: A row per segment: `feature`, `value`, `conversions`, `median_days`, `p90_days`, and
            the share that each of the `windows` captures, as `within_7d`.
        windows: A row per attribution window: `window`, `days`, `captured`, `cvr`, `measured`.
        timing: The features whose segments differ in delay by more than chance, the most first.
        total: `cvr`, `median_days` and `p90_days` of all clicks.
    """

    command = "explain"
    files: ClassVar = {
        "metrics.json": "total",
        "importance.csv": "table",
        **{f"{name}.csv": name for name in ("effects", "interactions", "delays", "windows")},
    }

    table: pa.Table
    effects: pa.Table
    interactions: pa.Table
    delays: pa.Table
    windows: pa.Table
    timing: tuple[str, ...]
    total: dict[str, float]
    notes: tuple[str, ...]
    inputs: tuple[Path, ...] = ()

    def verdict(self) -> str:
        leading = [row for row in self.table[:2].to_pylist() if row["importance"] >= _NOTICEABLE]
        rate = f"The model gives every click about {self.total['cvr']:.{self._decimals}%}."
        if leading:
            name = leading[0]["feature"]
            values = sorted(_of(self.effects, name), key=lambda row: row["cvr"])
            low, high = (
                f"{row['cvr']:.{self._decimals}%} for {row['value']}"
                for row in (values[0], values[-1])
            )
            then = "".join(f" Next comes {row['feature']}." for row in leading[1:])
            rate = f"The rate depends most on {name}: from {low} to {high}.{then}"
        if not len(self.windows):
            return rate
        half, most = (in_words(self.total[name] * DAY) for name in ("median_days", "p90_days"))
        delay = f"Half of the conversions come within {half}, and 90% within {most}."
        if not all(self.windows["measured"].to_pylist()):
            delay += (
                " The log was too short to show the late ones, so the true delays may be longer."
            )
        return f"{rate} {delay}"

    @property
    def _decimals(self) -> int:
        """Of a rate in percent: two digits of the mean rate show, however small it is."""
        return max(1, int(-np.log10(self.total["cvr"] + 1e-9)))

    def summary(self) -> str:
        tables = [each.text() for each in (self._importance(), self._windows()) if each.rows]
        return "\n\n".join(["\n".join(map(one_line, [self.verdict(), *self.notes])), *tables])

    def plot(self) -> "Figure":
        """The importance of the leading features."""
        from defcvr.analyses.explain_plots import importance_plot

        return importance_plot(self.table[:_MOST_FEATURES])

    def page(self) -> Page:
        report = Page("What the model has learned", self.notes[0])
        report.callout(self.verdict())
        if len(self.table):
            self._add_effects(report)
        if len(self.windows):
            self._add_delays(report)
        report.heading("How this was found")
        report.bullets(self.notes[1:])
        return report

    def _add_effects(self, report: Page) -> None:
        from defcvr.analyses.explain_plots import effects_plot

        report.heading("Which features matter")
        report.figure(self.plot(), "Each feature's share of the differences between predictions.")
        if pairs := [row for row in self.interactions.to_pylist() if row["importance"] >= 0.05]:
            named = "; ".join(f"{row['feature']} and {row['other']}" for row in pairs[:3])
            report.paragraph(f"The effect of one depends on the other for: {named}.")
        report.heading("What each value does")
        report.paragraph(
            "The predicted rate of typical clicks, if they all had this value. The dashed line is "
            f"their mean rate, {self.total['cvr']:.{self._decimals}%}. These are associations, "
            "and not causes."
        )
        for row in self.table[:_MOST_DRAWN].to_pylist():
            if row["importance"] >= _NOTICEABLE:
                values = _of(self.effects, row["feature"])
                ordered = row["kind"] != "categorical"
                report.figure(effects_plot(values, ordered, self.total["cvr"], self._decimals))
        report.note("effects.csv has all features, with up to 30 values of each.")

    def _add_delays(self, report: Page) -> None:
        from defcvr.analyses.explain_plots import delays_plot

        report.heading("What each attribution window would capture")
        report.table(self._windows())
        if len(self.delays):
            report.heading("How long each segment takes")
            differing = ", ".join(self.timing) or "none of the features"
            report.paragraph(f"The delay clearly differs by {differing}.")
        windows = [name for name in self.delays.column_names if name.startswith("within_")]
        for feature in self.timing[:_MOST_DELAYS]:
            values = sorted(
                _of(self.delays, feature)[:_MOST_SEGMENTS], key=lambda row: row["median_days"]
            )
            report.figure(delays_plot(values))
            names = [feature, *(name.removeprefix("within_") for name in windows[:-1])]
            rows = [[row["value"], *map(row.get, windows[:-1])] for row in values]
            note = "The share of each segment's conversions that a window captures."
            if windows[:-1]:
                report.table(
                    ReportTable(names, rows, note=note, formats=dict.fromkeys(names, ".0%"))
                )

    def _importance(self) -> ReportTable:
        rows = [
            [row["feature"], row["importance"], row["share"]]
            for row in self.table[:_MOST_FEATURES].to_pylist()
        ]
        formats = {"Importance": ".3f", "Share": ".0%"}
        return ReportTable(["Feature", *formats], rows, formats=formats)

    def _windows(self) -> ReportTable:
        rows = [
            [row["window"] + "*" * (not row["measured"]), row["captured"], row["cvr"]]
            for row in self.windows.to_pylist()
        ]
        note = "Of the conversions within the model's window; it knows nothing of later ones."
        if not all(self.windows["measured"].to_pylist()):
            note += " * Extrapolated: the log did not follow its clicks for so long."
        formats = {"Captured": ".1%", "Rate": f".{self._decimals + 1}%"}
        return ReportTable(["Window", *formats], rows, note=note, formats=formats)


def _of(table: pa.Table, feature: str) -> list[dict[str, Any]]:
    return [row for row in table.to_pylist() if row["feature"] == feature]


def _table(names: str, rows: list[list[Any]], **types: pa.DataType) -> pa.Table:
    """The columns that are neither text nor in `types` hold floats, even if there is no row."""
    schema = pa.schema((name, (_TEXT | types).get(name, pa.float64())) for name in names.split())
    return pa.Table.from_pylist([dict(zip(schema.names, row, strict=True)) for row in rows], schema)


def explain(model: Predictor) -> Explanation:
    """Needs no log: the model's profile says which values are common."""
    profile, curve = Profile.of(model), model.curve
    background = Background(model, profile)
    features, importance = background.features, background.importance()
    order, cvr = np.argsort(-importance, kind="stable"), float(expit(background.logit).mean())
    share = importance**2 / (np.sum(importance**2) + 1e-300)
    table = [[features[at].name, _kind(features[at]), importance[at], share[at]] for at in order]
    effects = [row for at in order for row in _effects(background, features[at], cvr)]
    pairs = sorted(background.interactions().items(), key=lambda pair: -pair[1])

    # Ratings have no window, and their delays are simulated.
    days = _window_lengths(curve) if np.isfinite(curve.clock.window) else []
    reach = np.add(days, curve.clock.resolution)
    names = [f"{each:.4g}d" if each >= 1 else f"{24 * each:.4g}h" for each in days]
    windows = [
        [
            name,
            length,
            captured,
            captured * cvr,
            bool(min(end, curve.times[-1]) <= curve.follow_up + 1e-4),
        ]
        for name, length, end, captured in zip(
            names, days, reach, curve.arrived(reach), strict=True
        )
    ]
    delays, timing = _delays(background, reach) if days else ([], ())
    within = " ".join(f"within_{name}" for name in names)
    return Explanation(
        _table("feature kind importance share", table),
        _table("feature value share effect cvr lift", effects),
        _table(
            "feature other importance",
            [[features[a].name, features[b].name, size] for (a, b), size in pairs],
        ),
        _table(
            f"feature value conversions median_days p90_days {within}",
            delays,
            conversions=pa.int64(),
        ),
        _table("window days captured cvr measured", windows, measured=pa.bool_()),
        timing,
        {"cvr": cvr} | dict(zip(("median_days", "p90_days"), _quantiles(curve), strict=True)),
        tuple(_notes(model, profile)),
    )


def _kind(feature: Feature) -> str:
    return "time" if isinstance(feature.field, Cycle) else type(feature.field).__name__.lower()


def _effects(background: Background, feature: Feature, cvr: float) -> list[list[Any]]:
    """Partial dependence (Friedman 2001), on the log odds and on the rate."""
    histogram = background.profile.histograms[feature.columns[0]]
    runs = feature.levels(histogram)
    logit = background.model.logit(background.given(feature, runs)).reshape(len(runs), -1)
    share = np.array([histogram.share(*run) for run in runs])
    effect, rate = logit.mean(1), expit(logit).mean(1)
    effect, lift = effect - share @ effect, rate / (share @ rate)
    return [
        [feature.name, feature.label(*run), share[at], effect[at], lift[at] * cvr, lift[at] - 1]
        for at, run in enumerate(runs)
    ]


def _window_lengths(curve: DelayCurve) -> list[float]:
    """The usual ones that the clock can tell apart, and the model's own."""
    window, tick = curve.clock.window, curve.clock.resolution
    usual = (each for each in WINDOWS if tick <= each < 0.99 * window)
    return [*(each for each in usual if curve.arrived(each + tick) >= _LEAST_CAPTURED), window]


def _quantiles(curve: DelayCurve) -> list[float]:
    """The median and the 90th percentile, of a delay that is recorded in whole ticks."""
    found = curve.quantile([0.5, 0.9]) - curve.clock.resolution / 2
    return np.clip(found, 0, curve.clock.window).tolist()


def _delays(background: Background, reach: Floats) -> tuple[list[list[Any]], tuple[str, ...]]:
    """The rows of `delays`, and `timing`; in both, the features that differ most come first."""
    model, profile = background.model, background.profile
    inputs = {each.columns[0]: each for each in background.features}
    rows, gaps = [], defaultdict(list)
    for each in profile.delays if profile.conversions else _modelled_delays(background):
        feature, curve = inputs[each.field], each.curve(model.curve)
        name, label = feature.name, feature.label(each.start, each.stop)
        rows.append([name, label, each.conversions, *_quantiles(curve), *curve.arrived(reach)])
        gap = np.mean((each.arrived - model.curve.arrived(each.ages)) ** 2)
        gaps[name].append(gap * (each.conversions or _UNRECORDED) - _CHANCE)
    spread = {name: sum(own) / len(own) ** 0.5 for name, own in gaps.items()}
    order = sorted(spread, key=lambda name: -spread[name])
    timing = tuple(name for name in order if spread[name] > 2 * _CHANCE)
    return sorted(rows, key=lambda row: order.index(row[0])), timing


def _modelled_delays(background: Background) -> Iterator[SegmentDelay]:
    """For a model without a profile: what its model of the delay says, if it has one."""
    model, times = background.model, ages(background.model.curve)
    for feature in background.features if model.delay else ():
        at = feature.columns[0]
        if isinstance(feature.field, Cycle):
            continue
        for run in segments(model.encoder, at, background.profile.histograms[at]):
            codes = background.given(feature, [run])
            arrived = model.arrived(codes.repeat(len(times), 0), np.tile(times, len(codes)))
            mean = np.average(arrived.reshape(len(codes), -1), 0, model.cvr(codes))
            yield SegmentDelay(times.tolist(), at, *run, None, (mean / mean[-1]).tolist())


def _notes(model: Predictor, profile: Profile) -> Iterator[str]:
    about, window = model.about, model.curve.clock.window
    trained = (
        f", trained up to {str(about['cutoff'])[:16].replace('T', ' ')}"
        if "cutoff" in about
        else ""
    )
    lag = report_lag_of(model)
    within = f" Window: {in_words((window - lag) * DAY)}." if np.isfinite(window) else ""
    if lag:
        within += f" Delays run to the report, which may take {in_words(lag * DAY)} more."
    yield f"Method: {about.get('method', 'unknown')}{trained}.{within}"
    yield (
        "The model was asked about made-up clicks, whose features vary independently. Features "
        "that go together in the log, such as a campaign and its ad groups, share their credit."
    )
    if profile.conversions is None:
        yield (
            "This model is a stream's, or too old to say how common each value was, so the shares "
            "are guessed from the values' order. A new one from `train` gives exact figures."
        )
    elif np.isfinite(window):
        yield (
            f"The delays are those of the {profile.conversions:,} conversions in training, "
            "corrected for the ones that had not yet come."
        )
