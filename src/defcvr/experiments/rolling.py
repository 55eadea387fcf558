"""Where to cut a log again and again, for a backtest or a rolling study.

Cut-offs are days on the axis of the log's `Span`. Tests never overlap, and hold final labels only.
"""

import math
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

from defcvr.data.logs import ClickLog
from defcvr.data.logs.settings import as_setting
from defcvr.data.pipeline.views import Span
from defcvr.data.times import DAY, SECOND, duration, in_words
from defcvr.errors import DefcvrError

Cutoffs = int | str | Sequence[Any]
"""How many, or the points in time themselves."""
_LONGEST_TEST = 14
"""In days. Few models are used for longer without training again."""
_ROUNDING = 1e-3
"""Keeps a time that is a whole number of steps from being floored to the one before."""


def whole(log: ClickLog) -> ClickLog:
    """The log with all its clicks. At the default cut-off, a training period may hold none."""
    return log if log.source.train_period is None else log.replace(train_period=None)


def rolling_cutoffs(
    span: Span, count: int, step: float, stop: float, final: float, remedy: str
) -> list[float]:
    """The starts of `count` tests of `step` days that end at `stop`, and not after `final`."""
    days = [stop - step * back for back in range(count, 0, -1)]
    if days[0] <= span.first_click or stop > final + _ROUNDING:
        raise DefcvrError(
            f"The clicks with final labels leave no room for {count} tests of "
            f"{in_words(step * DAY)} and for clicks to train on. Clicks start at "
            f"{span.label(span.first_click)}, and labels are final up to {span.label(final)}. "
            f"{remedy}"
        )
    return days


def daily_cutoffs(log: ClickLog, count: int) -> list[float]:
    """For a study: the last days whose labels are final, or the days from `as_of` on."""
    span = whole(log).span()
    final = min(math.floor(span.last_click) + 1, span.end - span.clock.window)
    final = math.floor(final + _ROUNDING)
    stop = final if log.source.as_of is None else span.cutoff + count
    remedy = "Shorten study.days or dataset.window, or move dataset.as_of."
    return rolling_cutoffs(span, count, 1, stop, final, remedy)


def backtest_cutoffs(log: ClickLog, cutoffs: Cutoffs) -> tuple[list[float], float]:
    """The cut-offs, and the days that each is tested on.

    By default the tests follow each other up to the last click whose label is final, or up to
    `as_of`, and leave at least half of the log before the first.
    """
    span, source = log.span(), log.source
    tick = max(span.clock.resolution, SECOND / DAY)
    final = min(span.last_click + tick, span.end - span.clock.window)
    if final <= span.first_click + tick:
        raise DefcvrError(
            f"A backtest needs clicks whose labels are final, and the log covers only "
            f"{in_words((span.end - span.first_click) * DAY)} with a window of "
            f"{in_words(span.clock.window * DAY)}. Use a longer log or a shorter dataset.window."
        )
    given = source.test_period and duration(source.test_period) / DAY
    if not isinstance(cutoffs, int):
        days = _listed(span, cutoffs, final)
        return days, min([given or _LONGEST_TEST, *(b - a for a, b in pairwise(days))])
    if cutoffs < 1:
        raise DefcvrError(f"cutoffs={cutoffs} is not valid: give 1 or more, or a list of dates.")
    stop = final if source.as_of is None else min(final, span.cutoff)
    step = given or min((stop - span.first_click) / (2 * cutoffs), _LONGEST_TEST)
    # Tests start at whole days or hours where they are that long.
    grain = next((size for size in (1, 1 / 24) if step >= size >= tick), tick)
    step, stop = max(step // grain, 1) * grain, math.floor(stop / grain + _ROUNDING) * grain
    remedy = "Lower cutoffs, dataset.test_period or dataset.window."
    return rolling_cutoffs(span, cutoffs, step, stop, final, remedy), step


def _listed(span: Span, cutoffs: Any, final: float) -> list[float]:
    if isinstance(cutoffs, str) or not isinstance(cutoffs, Iterable):
        cutoffs = [cutoffs]
    moments = (span.axis.parse("cutoffs", str(as_setting(each))) for each in cutoffs)
    days = sorted({span.axis.wall(moment) / DAY for moment in moments})
    if not days or days[0] <= span.first_click or days[-1] >= final:
        raise DefcvrError(
            f"The cutoffs must lie after {span.label(span.first_click)}, the first click, and "
            f"before {span.label(final)}, from when no label is final."
        )
    return days
