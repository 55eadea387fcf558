"""Whether correcting the delay would have paid, against ignoring it and against waiting."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from defcvr.analyses.replay import CutoffResult, replay
from defcvr.analyses.result import AnalysisResult
from defcvr.config import presets
from defcvr.config.recipe import Config
from defcvr.data.dataset import Source
from defcvr.data.logs import ClickSource
from defcvr.data.pipeline.notes import describe_rows
from defcvr.data.table import Floats
from defcvr.errors import DefcvrError
from defcvr.experiments.inputs import inputs_of
from defcvr.experiments.rolling import Cutoffs, whole
from defcvr.metrics.bootstrap import bootstrap
from defcvr.metrics.scores import log_losses, reliability
from defcvr.reports.escape import one_line
from defcvr.reports.page import Page
from defcvr.reports.tables import Estimate, ReportTable

_BASELINES = ("none", "mature")
"""Options of `delay=`: ignoring the delay, and waiting until labels are final."""
_LOSS_GAIN, _CALIBRATION_GAIN = 5e-4, 0.03
"""The least that counts, as a share of the log loss and of the conversions."""
_MOST_SEGMENTS = 30


@dataclass(frozen=True)
class MethodScores:
    """A method over all the cut-offs where it applies, with 95% intervals.

    Attributes:
        excess: The share by which its log loss exceeds the chosen method's on the same clicks.
        calibration: Predicted over actual conversions.
        reliability: The mean prediction and the actual rate in each tenth of the predictions.
        beaten: Whether the chosen method is better beyond chance, and by enough to matter.
    """

    cutoffs: int
    log_loss: Estimate
    excess: Estimate
    calibration: Estimate
    reliability: list[tuple[float, float]]
    beaten: bool


@dataclass(frozen=True, repr=False)
class Backtest(AnalysisResult):
    """What `backtest` found.

    Attributes:
        methods: The chosen method, the same ignoring the delay, the same waiting, then any others.
        standings: Of those that apply at some cut-off.
        table: A row per method and cut-off: `method`, `cutoff`, then the metrics of a run.
        segments: A row per method and segment: `method`, `segment`, `clicks`, `actual`,
            `predicted` and `calibration_ratio`.
        by: The column that makes the segments; None for click days.
    """

    command = "backtest"
    files: ClassVar = {"results.csv": "table", "segments.csv": "segments"}

    methods: tuple[str, ...]
    standings: dict[str, MethodScores]
    table: pa.Table
    segments: pa.Table
    by: str | None
    notes: tuple[str, ...]
    inputs: tuple[Path, ...] = ()

    @property
    def pays(self) -> bool:
        """Whether the chosen method beats ignoring the delay, and waiting if that is possible."""
        return all(
            self.standings[name].beaten for name in self.methods[1:3] if name in self.standings
        )

    def verdict(self) -> str:
        name = self.methods[0]
        chosen, ignoring, waiting = map(self.standings.get, self.methods[:3])
        assert chosen is not None
        if ignoring is None or not ignoring.beaten:
            return "The correction does not pay here: ignoring the delay is not clearly worse."
        gain = (
            f"ignoring the delay adds {ignoring.excess.value:.2%} to the log loss of {name}, and "
            f"predicts {ignoring.calibration.value:.0%} of the conversions where {name} predicts "
            f"{chosen.calibration.value:.0%}"
        )
        if waiting is None:
            return f"The correction pays: {gain}."
        if waiting.beaten:
            cost = f"{waiting.excess.value:.2%}"
            return f"The correction pays: {gain}; waiting for final labels adds {cost} to the loss."
        return f"Correct the delay, or wait for final labels, which is not clearly worse: {gain}."

    def summary(self) -> str:
        lines = map(one_line, [self.verdict(), *self.notes])
        return "\n".join([*lines, "", self._standings_table().text()])

    def page(self) -> Page:
        from defcvr.analyses.backtest_plots import cutoffs_plot
        from defcvr.reports.plots import reliability_plot

        report = Page("Backtest of a delay correction", self.notes[0])
        report.callout(self.verdict())
        report.table(self._standings_table())
        report.bullets(self.notes[1:])
        report.heading("By cut-off")
        report.figure(
            cutoffs_plot(self.table), "Each method on the clicks that followed each cut-off."
        )
        report.heading("Calibration")
        report.figure(
            reliability_plot({name: s.reliability for name, s in self.standings.items()}),
            "Each point is a tenth of the test clicks. Above the diagonal, predictions are too "
            "low.",
        )
        report.table(self._segments_table())
        return report

    def _standings_table(self) -> ReportTable:
        chosen = self.methods[0]
        columns = ["Method", "Cut-offs", "Log loss", f"Above {chosen}", "Predicted / actual"]
        rows = [
            [name, s.cutoffs, s.log_loss, None if name == chosen else s.excess, s.calibration]
            for name, s in self.standings.items()
        ]
        return ReportTable(
            columns,
            rows,
            note="delay=none ignores the delay; delay=mature trains only on clicks older than the "
            "window. Brackets hold 95% bootstrap intervals over the test clicks. Each difference "
            "in log loss is on the same clicks.",
            formats=dict(zip(columns[2:], (".4f", "+.2%", ".3f"), strict=True)),
        )

    def _segments_table(self) -> ReportTable:
        rows = self.segments.to_pylist()
        ratio = {(row["method"], row["segment"]): row["calibration_ratio"] for row in rows}
        own, names = [r for r in rows if r["method"] == self.methods[0]], list(self.standings)
        shown = [
            [r["segment"], r["clicks"], r["actual"], *(ratio.get((n, r["segment"])) for n in names)]
            for r in own[:_MOST_SEGMENTS]
        ]
        rest = f" The largest {len(shown)} of {len(own):,}; segments.csv has them all."
        return ReportTable(
            [self.by or "Click date", "Clicks", "Conversions", *names],
            shown,
            caption=f"Predicted / actual by {self.by or 'click date'}",
            note="Chance alone moves a ratio by about one over the root of the conversions."
            + (rest if len(own) > len(shown) else ""),
            formats={"Conversions": ",.0f"} | dict.fromkeys(names, ".2f"),
        )


def backtest(
    source: Source, configs: Sequence[Config], cutoffs: Cutoffs = 4, by: str | None = None
) -> Backtest:
    """Compares the methods with two baselines, which are the first one with another `delay=`.

    Args:
        by: The column that makes the segments; by default the first categorical feature.
    """
    source = ClickSource.required(source, "A backtest")
    named = _with_baselines(configs)
    by = by or next(iter(source.roles().categorical), None)
    log = source.open()
    read = list(describe_rows(whole(log).snapshot))
    rounds, notes = replay(log, named, cutoffs, by)
    for name in named:
        if refused := [each for each in rounds if name in each.refusals]:
            listed = ", ".join(each.cutoff for each in refused)
            where = "any cut-off" if len(refused) == len(rounds) else listed
            notes.append(f"'{name}' does not apply at {where}: {refused[0].refusals[name]}")
    applied = {name: own for name in named if (own := [e for e in rounds if name in e.cvr])}
    rows: list[dict[str, Any]] = [
        {"method": name, "cutoff": each.cutoff, **each.metrics[name]}
        for name, own in applied.items()
        for each in own
    ]
    columns = dict.fromkeys(key for row in rows for key in row)
    return Backtest(
        tuple(named),
        {name: _method_scores(name, next(iter(named)), own) for name, own in applied.items()},
        pa.table({key: [row.get(key) for row in rows] for key in columns}),
        pa.concat_tables(_segments(name, own) for name, own in applied.items()),
        by,
        (*notes, *read),
        inputs_of(source),
    )


def _with_baselines(configs: Sequence[Config]) -> dict[str, Config]:
    correcting = [config for config in configs if config["choices"]["delay"] not in _BASELINES]
    if not correcting:
        raise DefcvrError(
            "A backtest needs a method that corrects the delay, such as auto or logreg_fsiw. "
            "It adds the baselines itself."
        )
    chosen = correcting[0]
    name = chosen["choices"]["method"]
    named = {name: chosen}
    for delay in _BASELINES:
        swapped = {
            "delay": presets.read("delay", delay),
            "choices": chosen["choices"] | {"delay": delay},
        }
        named[f"{name} delay={delay}"] = {**chosen, **swapped}
    return named | {config["choices"]["method"]: config for config in configs}


def _method_scores(name: str, chosen: str, rounds: Sequence[CutoffResult]) -> MethodScores:
    label = np.concatenate([each.label for each in rounds])
    weight = np.concatenate([each.weight for each in rounds])
    cvr = np.concatenate([each.cvr[name] for each in rounds])
    rival = np.concatenate([each.cvr[chosen] for each in rounds])
    losses = log_losses(cvr, label), log_losses(rival, label)
    terms = weight * np.array([*losses, cvr, rival, label, np.ones(len(cvr))])

    def statistic(times: Floats) -> Floats:
        loss, rival_loss, *predicted, actual, total = terms @ times
        ratio, rival_ratio = np.array(predicted) / (actual or np.nan)
        further_off = abs(ratio - 1) - abs(rival_ratio - 1)
        return np.array([loss / total, loss / rival_loss - 1, ratio, further_off])

    if not weight @ label:
        raise DefcvrError(
            f"None of the {len(label):,} test clicks of {name} converted, so there is nothing to "
            "score. Choose other cutoffs or a longer dataset.test_period."
        )
    values, bounds = statistic(np.ones(len(cvr))), bootstrap(statistic, len(cvr))
    loss, excess, calibration, _ = (
        Estimate(value, interval=(low, high))
        for value, (low, high) in zip(values.tolist(), bounds.T.tolist(), strict=True)
    )
    predicted, actual, _ = reliability(cvr, label, weight, 10)
    points = list(zip(predicted.tolist(), actual.tolist(), strict=True))
    _, least_excess, _, least_further_off = bounds[0]
    clear = least_excess > 0 or least_further_off > _CALIBRATION_GAIN
    beaten = bool(clear and excess.value >= _LOSS_GAIN)
    return MethodScores(len(rounds), loss, excess, calibration, points, beaten)


def _segments(name: str, rounds: Sequence[CutoffResult]) -> pa.Table:
    rows = pa.concat_tables(
        pa.table(
            {
                "segment": pa.array(each.segments).take(each.segment),
                "actual": each.weight * each.label,
                "predicted": each.weight * each.cvr[name],
            }
        )
        for each in rounds
    )
    sums = [([], "count_all"), ("actual", "sum"), ("predicted", "sum")]
    table = rows.group_by("segment", use_threads=False).aggregate(sums)
    table = table.select(["segment", "count_all", "actual_sum", "predicted_sum"])
    table = table.rename_columns(["segment", "clicks", "actual", "predicted"])
    table = table.sort_by([("clicks", "descending"), ("segment", "ascending")])
    actual, predicted = np.asarray(table["actual"]), np.asarray(table["predicted"])
    ratio = pa.array(predicted / np.where(actual > 0, actual, np.nan))
    table = table.add_column(0, "method", pa.repeat(name, len(table)))
    return table.append_column("calibration_ratio", ratio)
