"""Where a log's observation ends, read from the evidence and not from its largest time."""

import math
from dataclasses import dataclass

import numpy as np

from defcvr.data.curve import estimate_curve
from defcvr.data.logs.axis import DAY, HOUR, NEVER, Micros
from defcvr.data.table import Clock, Floats

OUTAGE_LEVEL = 0.02
"""The share of conversions that is supposed to get through while tracking is down."""
_EVIDENCE = 7.0
"""The log-likelihood ratio for a feed that has stopped. Chance gives it in one log of 1,000, and
then costs a few conversions, whereas a missed stop lowers every bid."""
_STRAY_SHARE, _MISSED = 0.002, 30
_STRAGGLERS = 3, 50
"""As large a share of the conversions may trickle in after a stop, within these bounds."""
_LEAST_BEFORE = 5
"""Fewer conversions say nothing of how many should follow."""
_PRECEDENTS = 8
"""The weeks that say what is usual."""
_SAMPLE = 20_000


def latest_time(times: Micros) -> int:
    """The latest of these times that is not stray.

    Strays are at most two times, or one in 500, after a run of empty days that is over twice as
    long as any among the 60 busy days before it, and that would hold 30 times at the latest rate.
    """
    first = int(times.min()) // DAY
    counts = np.bincount(times // DAY - first)
    days = np.flatnonzero(counts)
    later = len(times) - np.cumsum(counts[days])
    most = min(max(_STRAY_SHARE * len(times), 2), len(times) / 20)
    empty = np.diff(days) - 1
    for at in np.flatnonzero(later[:-1] <= most).tolist():
        since = max(at - 10, 0)
        daily = counts[days[since : at + 1]].sum() / (days[at] - days[since] + 1)
        if empty[at] > max(2 * empty[max(at - 60, 0) : at].max(initial=1), _MISSED / daily):
            return int(times.max(where=times // DAY <= first + days[at], initial=-NEVER))
    return int(times.max())


@dataclass(frozen=True)
class Silence:
    """From `start` on, hardly any conversion was recorded, though `due` rows should have."""

    start: int
    due: float


def final_silence(
    click: Micros, conversion: Micros, weight: Floats | None, end: int, tick: int, clock: Clock
) -> Silence | None:
    """The stretch before `end` in which the conversions' feed had stopped, if there is one.

    What is due in a stretch follows from the clicks and the delay curve, scaled by how much
    came of what was due in the same stretch of the quieter of the weeks before. So nights,
    weekends and clumps are no evidence. With `n` conversions recorded in it, the log-likelihood
    ratio of a stop is `(1 - OUTAGE_LEVEL) * due + n * log(OUTAGE_LEVEL)`.

    Args:
        click, conversion: Of the clicks before `end`.
    """
    seen = np.flatnonzero((conversion < end) & (conversion // tick >= click // tick))
    times = np.sort(conversion[seen]) // tick * tick
    starts = np.unique(times[-1 - int(np.clip(_STRAY_SHARE * len(times), *_STRAGGLERS)) :]) + tick
    starts = starts[end - starts >= HOUR]  # A shorter lag changes nothing that matters.
    seen = seen[:: len(seen) // _SAMPLE + 1]
    delay = (conversion[seen] // tick - click[seen] // tick) * (tick / DAY)
    if not len(starts) or not (delay <= clock.window).any():
        return None
    delay = np.where(delay <= clock.window, delay, np.nan)
    curve = estimate_curve(delay, (end - click[seen] // tick * tick) / DAY, clock)
    rows = np.flatnonzero(click >= starts[0] - (7 * _PRECEDENTS + curve.times[-1]) * DAY)
    rows = rows[:: len(rows) // _SAMPLE + 1]
    if not len(rows):
        return None
    clicks = click[rows] // tick * tick
    worth = np.ones(len(rows)) if weight is None else weight[rows]
    # One heavy row must not pass for many that are due.
    worth = np.minimum(worth, np.quantile(worth, 0.99))

    def exposure(start: int, stop: int) -> float:
        arrived = curve.arrived((np.array([[start], [stop]]) - clicks) / DAY)
        return float((arrived[1] - arrived[0]) @ worth)

    def recorded(start: int, stop: int) -> int:
        return int(np.diff(np.searchsorted(times, [start, stop]))[0])

    def usual_rate(start: int) -> float:
        """Conversions per unit of exposure, in stretches like the one from `start` to the end."""
        since = max(start - 7 * _PRECEDENTS * DAY, int(clicks.min()))
        for cycle in (7 * DAY, DAY):
            shift = math.ceil((end - start) / cycle) * cycle
            backs = range(shift, start - since + 1, shift)[:_PRECEDENTS]
            stretches = [(start - back, end - back) for back in backs]
            if rates := [recorded(*s) / due for s in stretches if (due := exposure(*s))]:
                return float(np.quantile(rates, 0.2))
        return math.inf

    best, evidence = None, _EVIDENCE
    for start in starts.tolist():
        since = start - 7 * _PRECEDENTS * DAY
        if (before := recorded(since, start)) < _LEAST_BEFORE:
            continue
        overall = before / max(exposure(since, start), 1e-9)
        cost = recorded(start, end) * math.log(OUTAGE_LEVEL)
        if (ahead := exposure(start, end)) * overall + cost > evidence:
            due = ahead * min(usual_rate(start), overall)
            if (ratio := (1 - OUTAGE_LEVEL) * due + cost) > evidence:
                best, evidence = Silence(start, due), ratio
    return best
