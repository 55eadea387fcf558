"""Where a log's observation ends, read from the evidence and not from its largest time."""

import math
from dataclasses import dataclass

import numpy as np

from defcvr.data.curve import estimate_curve
from defcvr.data.table import Clock, Floats
from defcvr.data.times import DAY, HOUR, NEVER, Micros

OUTAGE_LEVEL = 0.02
"""The share of conversions that is supposed to get through while tracking is down."""
_EVIDENCE = 7.0
"""The log-likelihood ratio for a feed that has stopped. Chance gives it in one log of 1,000, and
then costs a few conversions, whereas a missed stop lowers every bid."""
_FAR = 730
"""Days past all clicks, beyond which any number of times are placeholders or slips."""
_STRAY_CLICKS, _STRAY_SHARE, _MISSED = 5, 0.005, 30
"""At most so many clicks, or this share, are stray after days that should have held 30."""
_STRAGGLERS = 5, 50
"""As large a share of the conversions may trickle in after a stop, within these bounds."""
_LATEST = 8
"""The conversions that show the latest rate. With fewer in all, nothing is known to be due."""
_PRECEDENTS = 8
"""The weeks that say what is usual."""
_SAMPLE = 20_000
"""Rows enough to tell what was due."""
_REPORTED = 0.99
"""The share of the reports that is waited for. A later one is missed only if its conversion came
near the window's end as well, and a few backfills must not keep every click open for months."""


def usual_lag(lags: Micros, step: int) -> int:
    """The time from a conversion to its report that nearly all keep to, in whole steps."""
    return math.ceil(np.quantile(lags, _REPORTED, method="lower") / step) * step if len(lags) else 0


def latest_time(click: Micros, conversion: Micros, window: int) -> int:
    """The latest time that is not stray.

    Clicks are stray after two empty years. A few are also stray after a run of empty days that is
    over twice as long as any among the 60 busy days before it, and that would hold 30 clicks at the
    latest rate. Conversions are stray with their clicks, or two years and a window after the last.
    """
    first = int(click.min()) // DAY
    day = click // DAY
    day -= first
    counts = np.bincount(day)
    days = np.flatnonzero(counts)
    later, empty = len(click) - np.cumsum(counts[days]), np.diff(days) - 1
    few = min(max(_STRAY_SHARE * len(click), _STRAY_CLICKS), len(click) / 20)

    def is_gap(at: int) -> bool:
        since = max(at - 10, 0)
        daily = counts[days[since : at + 1]].sum() / (days[at] - days[since] + 1)
        return empty[at] > max(2 * empty[max(at - 60, 0) : at].max(initial=1), _MISSED / daily)

    far = (empty > _FAR) & (later[:-1] < len(click) / 2)
    candidates = np.flatnonzero(far | (later[:-1] <= few)).tolist()
    last = next((at for at in candidates if far[at] or is_gap(at)), -1)
    sound = click < (first + int(days[last]) + 1) * DAY
    latest = int(click.max(where=sound, initial=-NEVER))
    sound &= conversion <= latest + window + _FAR * DAY
    return int(conversion.max(where=sound, initial=latest))


@dataclass(frozen=True)
class StalledFeed:
    """From `start` on, hardly any conversion was recorded, though `due` should have been."""

    start: int
    due: float


def stalled_feed(
    click: Micros, conversion: Micros, weight: Floats | None, end: int, tick: int, clock: Clock
) -> StalledFeed | None:
    """The stretch before `end` in which the conversions' feed had stopped, if there is one.

    With `n` conversions recorded in it, the log-likelihood ratio of a stop is
    `(1 - OUTAGE_LEVEL) * due + n * log(OUTAGE_LEVEL)`.

    Args:
        click, conversion: Of the clicks before `end`.
    """
    if not len(click):
        return None
    # Once every label is final, nothing is due, and no conversion shows that the feed ran on.
    end = min(end, int(click.max()) // tick * tick + round(clock.window * DAY) + tick)
    counted = conversion < end if weight is None else (conversion < end) & (weight > 0)
    seen = np.flatnonzero(counted)
    seen = seen[conversion[seen] // tick >= click[seen] // tick]
    times = np.sort(conversion[seen]) // tick * tick
    stragglers = int(np.clip(_STRAY_SHARE * len(times), *_STRAGGLERS))
    starts = np.unique(times[_LATEST - 1 :][-1 - stragglers :]) + tick
    # A shorter lag changes nothing that matters.
    starts = starts[end - starts >= max(min(HOUR, (end - int(click.min())) // 200), tick)]
    if not len(starts):
        return None
    feed = _Feed(click, conversion, weight, seen, int(starts[0]), end, tick, clock)
    rate = min(feed.rate(feed.first, int(starts[0])), 1e9)

    def evidence(start: int, due: float) -> float:
        return (1 - OUTAGE_LEVEL) * due + feed.recorded(start, end) * math.log(OUTAGE_LEVEL)

    # The likeliest start at one rate for all, which must then hold at a cautious rate.
    for start in sorted(
        starts.tolist(), key=lambda at: -evidence(at, rate * feed.exposure(at, end))
    ):
        # What is due is at most this, which is far quicker to find.
        at_most = feed.exposure(start, end) * feed.rate(feed.first, start)
        if evidence(start, at_most) <= _EVIDENCE * feed.unit:
            continue
        due = feed.due(start)
        trickle = feed.recorded(start, end) <= feed.unit + 2 * OUTAGE_LEVEL * due
        if trickle and evidence(start, due) > _EVIDENCE * feed.unit:
            return StalledFeed(start, due)
    return None


class _Feed:
    """The conversions of any stretch of the weeks up to `start`: recorded, and to be expected.

    Attributes:
        unit: The weight of the lightest converted row, which is one piece of evidence.
        first: Where those weeks begin.
    """

    def __init__(
        self,
        click: Micros,
        conversion: Micros,
        weight: Floats | None,
        seen: np.ndarray,
        start: int,
        end: int,
        tick: int,
        clock: Clock,
    ) -> None:
        def worth(rows: np.ndarray) -> Floats:
            """One heavy row must not pass for many."""
            if weight is None:
                return np.ones(len(rows))
            return np.minimum(weight[rows], 3 * np.quantile(weight[rows], 0.99, method="lower"))

        seen = seen[np.argsort(conversion[seen])]
        self.end, self.times = end, conversion[seen] // tick * tick
        self.totals = np.append(0, np.cumsum(worth(seen), dtype=np.float64))
        self.unit = float(np.quantile(worth(seen), 0.05, method="lower"))
        seen = seen[:: len(seen) // _SAMPLE + 1]
        delay = (conversion[seen] // tick - click[seen] // tick) * (tick / DAY)
        elapsed = (end - click[seen] // tick * tick) / DAY
        self.curve = estimate_curve(np.minimum(delay, clock.window), elapsed, clock, worth(seen))
        rows = np.flatnonzero(
            click >= min(start, click.max()) - (7 * _PRECEDENTS + clock.window) * DAY
        )
        rows = rows[:: len(rows) // _SAMPLE + 1]
        rows = rows[np.argsort(click[rows])]  # In order, they are quicker to find on the curve.
        self._totals_due: dict[int, float] = {}
        self.clicks, self.weight = click[rows] // tick * tick, worth(rows)
        self.first = max(start - 7 * _PRECEDENTS * DAY, int(self.clicks.min()))

    def recorded(self, start: int, stop: int) -> float:
        return float(np.diff(self.totals[np.searchsorted(self.times, [start, stop])])[0])

    def exposure(self, start: int, stop: int) -> float:
        return self._due_by(stop) - self._due_by(start)

    def _due_by(self, time: int) -> float:
        if time not in self._totals_due:
            arrived = self.curve.arrived((time - self.clicks) / DAY)
            self._totals_due[time] = float(arrived @ self.weight)
        return self._totals_due[time]

    def rate(self, start: int, stop: int) -> float:
        exposure = self.exposure(start, stop)
        return self.recorded(start, stop) / exposure if exposure > 0 else math.inf

    def due(self, start: int) -> float:
        """From `start` to the end, at the lowest of three rates per click that was due.

        They are that of the last weeks; that of the latest conversions, with a third more for
        their noise; and that of the same stretch in the quieter of the weeks before. So a real
        fall, nights, weekends and clumps are no evidence of a stop.
        """
        latest = int(self.times[np.searchsorted(self.times, start) - _LATEST])
        rates = [self.rate(self.first, start), 1.3 * self.rate(latest, start)]
        for cycle in (7 * DAY, DAY):
            shift = math.ceil((self.end - start) / cycle) * cycle
            backs = range(shift, start - self.first + 1, shift)[:_PRECEDENTS]
            usual = [self.rate(start - back, self.end - back) for back in backs]
            if usual := [rate for rate in usual if rate < math.inf]:
                rates.append(float(np.quantile(usual, 0.2)))
                break
        return self.exposure(start, self.end) * min(rates) if min(rates) < math.inf else 0.0
