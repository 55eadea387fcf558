"""Replaying a log: at each cut-off, train on what was known and predict the next clicks."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np

from defcvr.config.recipe import Config
from defcvr.data.logs import ClickSource
from defcvr.data.logs.source import as_setting
from defcvr.data.table import Flags, Floats, Index
from defcvr.data.times import DAY, duration, in_words
from defcvr.errors import DefcvrError, NotApplicableError
from defcvr.experiments.evaluation import fit_one
from defcvr.system.progress import progress

Cutoffs = int | str | Sequence[Any]
"""How many, or the points in time themselves."""
_LONGEST_TEST = 14


@dataclass(frozen=True)
class Round:
    """One cut-off's test rows, and what each method that applies there made of them.

    Attributes:
        segment: Each row's position in `segments`.
        refusals: Why the other methods do not apply.
    """

    cutoff: str
    label: Flags
    weight: Floats
    segment: Index
    segments: list[str]
    cvr: dict[str, Floats] = field(default_factory=dict)
    metrics: dict[str, dict[str, float]] = field(default_factory=dict)
    refusals: dict[str, str] = field(default_factory=dict)


def schedule(source: ClickSource, cutoffs: Cutoffs) -> tuple[list[float], float]:
    """The cut-offs on the axis of `source.span()`, and the days that each is tested on.

    By default the tests follow each other up to the last click whose label is final, and leave at
    least half of the log before the first.
    """
    span = source.span()
    tick = max(span.clock.resolution, 1 / 86_400)
    stop = min(span.last_click + tick, span.end - span.clock.window)
    if stop <= span.first_click + tick:
        raise DefcvrError(
            f"A backtest needs clicks whose labels are final, and the log covers only "
            f"{in_words((span.end - span.first_click) * DAY)} with a window of "
            f"{in_words(span.clock.window * DAY)}. Use a longer log or a shorter dataset.window."
        )
    given = source.test_period and duration(source.test_period) / DAY
    if not isinstance(cutoffs, int):
        listed = (
            cutoffs if isinstance(cutoffs, Iterable) and not isinstance(cutoffs, str) else [cutoffs]
        )
        moments = (span.axis.parse("cutoffs", str(as_setting(each))) for each in listed)
        days = sorted({span.axis.wall(moment) / DAY for moment in moments})
        if not days or days[0] <= span.first_click or days[-1] >= stop:
            raise DefcvrError(
                f"The cutoffs must lie after {span.label(span.first_click)}, the first click, and "
                f"before {span.label(stop)}, from when no label is final."
            )
        # Tests that overlapped would count the same clicks twice.
        return days, min([given or _LONGEST_TEST, *(b - a for a, b in pairwise(days))])
    if cutoffs < 1:
        raise DefcvrError(f"cutoffs={cutoffs} is not valid: give 1 or more, or a list of dates.")
    stop = stop if source.as_of is None else min(stop, span.cutoff)
    step = given or min((stop - span.first_click) / (2 * cutoffs), _LONGEST_TEST)
    grain = next((size for size in (1, 1 / 24) if step >= size >= tick), tick)
    step, stop = max(step // grain, 1) * grain, math.floor(stop / grain + 1e-3) * grain
    days = [stop - step * back for back in range(cutoffs, 0, -1)]
    if days[0] <= span.first_click:
        raise DefcvrError(
            f"The clicks with final labels leave no room for {cutoffs} tests of "
            f"{in_words(step * DAY)}. Lower cutoffs, dataset.test_period or dataset.window."
        )
    return days, step


def replay(
    source: ClickSource, configs: Mapping[str, Config], cutoffs: Cutoffs, by: str | None
) -> tuple[list[Round], list[str]]:
    """The rounds, and sentences on them. A cut-off where the first method fails is left out."""
    days, test_days = schedule(source, cutoffs)
    span, rounds, skipped = source.span(), [], []
    with progress("Backtest", len(days)) as advance:
        for day in days:
            try:
                rounds.append(_round(source.at(day, test_days), span.label(day), configs, by))
            except NotApplicableError as refusal:
                skipped.append(f"Left out the cut-off {span.label(day)}: {refusal}")
            advance()
    if not rounds:
        raise DefcvrError(f"No cut-off can be replayed. {skipped[-1]}")
    plan = (
        f"Trained at {', '.join(each.cutoff for each in rounds)}, and tested each time on the "
        f"clicks of the next {in_words(test_days * DAY)}. "
        f"Window: {in_words(span.clock.window * DAY)}."
    )
    return rounds, [plan, *skipped]


def _round(
    source: ClickSource, cutoff: str, configs: Mapping[str, Config], by: str | None
) -> Round:
    cut = source.cut()
    if not len(cut.test):
        raise NotApplicableError("No click with a final label follows it.")
    if np.isnan(cut.delay).all():
        raise NotApplicableError("No conversion was seen before it.")
    groups, weight = source.groups(by), cut.column(cut.log.layout.weight, cut.test)
    weight = np.ones(len(cut.test)) if weight is None else weight.astype(np.float64)
    result = Round(cutoff, cut.labels(cut.test), weight, groups.test, groups.labels)
    for name, config in configs.items():
        try:
            scored = fit_one(source, config)
            assert scored.cvr is not None
            result.cvr[name], result.metrics[name] = scored.cvr, scored.record.metrics
        except NotApplicableError as refusal:
            if not result.cvr:
                raise
            result.refusals[name] = str(refusal)
    return result
