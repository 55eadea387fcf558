"""Whether correcting the delay would have paid, against ignoring it and against waiting."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pyarrow as pa

from defcvr.analyses.replay import CutoffResult, replay
from defcvr.analyses.result import AnalysisResult
from defcvr.config import presets
from defcvr.config.recipe import Config
from defcvr.data.dataset import Source
from defcvr.data.logs import ClickSource
from defcvr.data.pipeline.notes import describe_rows
from defcvr.data.times import DAY, in_words
from defcvr.errors import DefcvrError
from defcvr.experiments.inputs import inputs_of
from defcvr.experiments.rolling import Cutoffs, whole
from defcvr.metrics.jackknife import FEWEST_DAYS, day_blocks, day_count, ratio_margin
from defcvr.metrics.scores import log_losses, reliability
from defcvr.reports.page import Page
from defcvr.reports.tables import Estimate, ReportTable
from defcvr.terminal import one_line

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_BASELINES = ("none", "mature")
"""Options of `delay=`: ignoring the delay, and waiting until labels are final."""
_LOSS_GAIN, _CALIBRATION_GAIN = 5e-4, 0.03
"""The least that counts, as a share of the log loss and of the conversions."""
_MOST_SEGMENTS = 30


@dataclass(frozen=True)
class MethodScores:
    """A method over all the cut-offs where it applies, with 95% intervals.

    Attributes:
        conversions: How many its test clicks brought, by their weights.
        excess: The share by which its log loss exceeds the chosen method's on the same clicks.
        calibration: Predicted over actual conversions.
        reliability: The mean prediction and the actual rate in each tenth of the predictions.
        beaten: Whether the chosen method is better beyond chance, and by enough to matter.
    """

    cutoffs: int
    conversions: float
    log_loss: Estimate
    excess: Estimate
    calibration: Estimate
    reliability: list[tuple[float, float]]
    beaten: bool

    @property
    def predicted(self) -> float:
        return self.conversions * self.calibration.value

    def bids(self) -> str:
        """A bid is in proportion to the predicted rate, so it is off by as much as the total."""
        error = self.calibration.value - 1
        if round(100 * error) == 0:
            return "bids right on average"
        return f"bids {abs(error):.0%} too {'high' if error > 0 else 'low'}"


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
        window: In days; how long a label takes to be final.
    """

    command = "backtest"
    files: ClassVar = {"results.csv": "table", "segments.csv": "segments"}

    methods: tuple[str, ...]
    standings: dict[str, MethodScores]
    table: pa.Table
    segments: pa.Table
    by: str | None
    window: float
    notes: tuple[str, ...]
    inputs: tuple[Path, ...] = ()

    @property
    def pays(self) -> bool:
        """Whether the chosen method beats ignoring the delay, and waiting if that is possible."""
        return all(
            self.standings[name].beaten for name in self.methods[1:3] if name in self.standings
        )

    def verdict(self) -> str:
        chosen = self.standings[self.methods[0]]
        ignoring, waiting = map(self.standings.get, self.methods[1:3])
        if ignoring is None or not ignoring.beaten:
            answer = "The correction does not pay here: ignoring the delay is not clearly worse."
        elif waiting is None:
            answer = "The correction pays: it beats ignoring the delay, and waiting is impossible."
        elif waiting.beaten:
            answer = "The correction pays: it beats both ignoring the delay and waiting."
        else:
            answer = "Correct the delay, or wait for final labels, which is not clearly worse."
        sentences = [
            answer,
            f"The test clicks brought {chosen.conversions:,.0f} conversions.",
            f"With the correction, {self.methods[0]} predicted {chosen.predicted:,.0f}, which puts "
            f"{chosen.bids()}.",
        ]
        wait = f"Waiting {in_words(self.window * DAY)} for final labels"
        for choice, baseline in (("Ignoring the delay", ignoring), (wait, waiting)):
            if baseline is not None:
                sentences.append(f"{choice} {_outcome(baseline, chosen)}.")
        return " ".join(sentences)

    def summary(self) -> str:
        lines = map(one_line, [self.verdict(), *self.notes])
        return "\n".join([*lines, "", self._standings_table().text()])

    def plot(self) -> "Figure":
        """Each method's scores at each cut-off."""
        from defcvr.analyses.backtest_plots import cutoffs_plot

        return cutoffs_plot(self.table)

    def page(self) -> Page:
        from defcvr.reports.plots import reliability_plot

        report = Page("Backtest of a delay correction", self.notes[0])
        report.callout(self.verdict())
        report.table(self._standings_table())
        report.bullets(self.notes[1:])
        report.heading("By cut-off")
        report.figure(self.plot(), "Each method on the clicks that followed each cut-off.")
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
            "window. Brackets hold 95% intervals from resampling blocks of test days. Each "
            "difference in log loss is on the same clicks.",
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
            note="Chance alone moves a ratio by at least one over the root of the conversions."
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
    source = ClickSource.required(source, "A backtest", [by])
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
    if day_count(np.concatenate([each.time for each in rounds])) < FEWEST_DAYS:
        notes.append(
            f"The test clicks fall on fewer than {FEWEST_DAYS} days, so the intervals leave out "
            "how days differ, and may be too narrow. Use more cutoffs or a longer "
            "dataset.test_period."
        )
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
        log.span().clock.window,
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


def _outcome(baseline: MethodScores, chosen: MethodScores) -> str:
    """What a baseline would have done, as the rest of a sentence that begins with it."""
    words = f"would have predicted {baseline.predicted:,.0f}"
    if baseline.cutoffs < chosen.cutoffs:
        words = (
            f"was possible at {baseline.cutoffs} of {chosen.cutoffs} cut-offs, where it {words} of "
            f"{baseline.conversions:,.0f}"
        )
    words += f", with {baseline.bids()}"
    further_off = abs(baseline.calibration.value - 1) - abs(chosen.calibration.value - 1)
    if baseline.beaten and further_off <= _CALIBRATION_GAIN:
        return f"{words}, and would have priced single clicks less accurately"
    return words


def _method_scores(name: str, chosen: str, rounds: Sequence[CutoffResult]) -> MethodScores:
    label = np.concatenate([each.label for each in rounds])
    weight = np.concatenate([each.weight for each in rounds])
    cvr = np.concatenate([each.cvr[name] for each in rounds])
    rival = np.concatenate([each.cvr[chosen] for each in rounds])
    if not (conversions := float(weight @ label)):
        raise DefcvrError(
            f"None of the {len(label):,} test clicks of {name} converted, so there is nothing to "
            "score. Choose other cutoffs or a longer dataset.test_period."
        )
    block = day_blocks(np.concatenate([each.time for each in rounds]), weight)
    actual, predicted, rival_predicted, loss, rival_loss = (
        weight * values
        for values in (label, cvr, rival, log_losses(cvr, label), log_losses(rival, label))
    )
    mean_loss = _positive(*ratio_margin(loss, weight, block))
    # The conversions are on top, since leaving out a block may leave none.
    inverse, margin = ratio_margin(actual, predicted, block)
    calibration = _positive(1 / inverse, margin / inverse**2)
    excess, margin = ratio_margin(loss - rival_loss, rival_loss, block)
    # |a| - |b| is the smaller of |a| - b and |a| + b. Unlike it, they have no kink, which a
    # jackknife would miss.
    error = np.sign(calibration.value - 1) * (predicted - actual) - _CALIBRATION_GAIN * actual
    rival_error = rival_predicted - actual
    leads = (ratio_margin(error + sign * rival_error, weight, block) for sign in (-1, 1))
    clear = excess > margin or all(lead > chance for lead, chance in leads)
    means, rates, _ = reliability(cvr, label, weight, 10)
    return MethodScores(
        len(rounds),
        conversions,
        mean_loss,
        Estimate(excess, interval=(excess - margin, excess + margin)),
        calibration,
        list(zip(means.tolist(), rates.tolist(), strict=True)),
        beaten=clear and excess >= _LOSS_GAIN,
    )


def _positive(value: float, margin: float) -> Estimate:
    """The interval on the scale of logarithms, where it stays above 0 and allows for skew."""
    with np.errstate(over="ignore"):
        factor = float(np.exp(margin / value))
    return Estimate(value, interval=(value / factor, value * factor))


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
    totals = [([], "count_all"), ("actual", "sum"), ("predicted", "sum")]
    table = rows.group_by("segment", use_threads=False).aggregate(totals)
    table = table.select(["segment", "count_all", "actual_sum", "predicted_sum"])
    table = table.rename_columns(["segment", "clicks", "actual", "predicted"])
    table = table.sort_by([("clicks", "descending"), ("segment", "ascending")])
    actual, predicted = np.asarray(table["actual"]), np.asarray(table["predicted"])
    ratio = pa.array(predicted / np.where(actual > 0, actual, np.nan))
    table = table.add_column(0, "method", pa.repeat(name, len(table)))
    return table.append_column("calibration_ratio", ratio)
