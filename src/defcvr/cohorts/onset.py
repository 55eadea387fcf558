"""When a change began, and on which clock: that of the clicks, or that of the calendar.

A lower rate touches only the clicks from some day on. A stalled feed silences the old clicks too.
Each is one factor on a run of periods of the same triangle, so their likelihoods compare.
"""

from dataclasses import dataclass, fields, replace

import numpy as np

from defcvr.cohorts.clicks import Clicks, RowModel
from defcvr.cohorts.counts import Triangle
from defcvr.cohorts.replay import RECENT
from defcvr.cohorts.surveillance import Watched
from defcvr.data.table import Flags, Floats, Index, sums

_CALENDAR, _CLICKS = 4.0, 2.0
"""The log-likelihood ratio that each clock needs over the other. A feed seldom fails by half."""
SILENT = 0.1
"""Where neither is clear, fewer than this share of the usual conversions is a fault of the feed."""
_ENDED = 3.0
"""What a change that is over must gain in log likelihood, for its second date."""
_PRIOR = 10.0
"""In conversions: the pull of the model on the segment's own past. The tail of a model's delays
can be off many times over, so there it is 1."""
_UNSEEN = 1.0
"""What a change must gain for having begun before the watched time."""
_CURVE_ROWS, _DELAY_BINS = 100, 10


@dataclass(frozen=True)
class Episode:
    """A run of periods with more or fewer conversions than usual.

    Attributes:
        start, stop: In days before the end of observation. `stop` is 0 if it has not ended.
        on_calendar: Whether those are the days of the conversions, or else of the clicks.
        is_clear: False if the other clock fits about as well.
    """

    start: float
    stop: float
    observed: float
    usual: float
    on_calendar: bool
    is_clear: bool = True


def episode(watched: Watched, segment: int | None, direction: int, dispersion: float) -> Episode:
    """The likeliest fall (`direction` -1) or rise in the watched time; with None, of all clicks."""
    triangle = Triangle(_clicks_of(watched, segment))
    observed, expected = triangle.observed(), triangle.expected
    when = triangle.cohort - triangle.delay
    watched_periods = max(int(np.ceil((watched.length - triangle.idle) / triangle.period)), 1)
    before, cells = when >= watched_periods, (when >= 0) & (when < watched_periods)
    # What is usual is the model, matched to the past in all, by delay, and by weekday.
    delay = triangle.delay_bins(_DELAY_BINS).of(triangle.delay)
    for group, prior in ((0 * when, _PRIOR), (delay, 1.0), (when % triangle.cycle, _PRIOR)):
        seen, due = (sums(group.ravel(), (x * before).ravel()) for x in (observed, expected))
        expected = expected * ((seen + prior) / (due + prior))[group]

    def likeliest(period: Index, periods: int, on_calendar: bool) -> tuple[float, Flags, Episode]:
        counts = np.stack([sums(period[cells], x[cells])[:periods] for x in (observed, expected)])
        gain, stop, start = _likeliest_run(counts / dispersion, direction, watched_periods)
        first, last = triangle.days_ago(np.array([start, stop])).tolist()
        count, usual = counts[:, stop:start].sum(1).tolist()
        inside = cells & (period >= stop) & (period < start)
        return gain, inside, Episode(first, last * (stop > 0), count, usual + 1e-9, on_calendar)

    # A change on the click clock may have begun just before the cut-off, unseen by the model.
    by_click, of_clicks, clicks = likeliest(triangle.cohort, watched_periods + RECENT, False)
    by_day, of_days, days = likeliest(when, watched_periods, True)
    # A sale can fall mostly on the youngest clicks, so the others are asked on their own too.
    others = np.array([x[of_days & ~of_clicks].sum() for x in (observed, expected)]) / dispersion
    if max(by_day - by_click, float(_gain(others, direction))) > _CALENDAR:
        return days
    if by_click - by_day > _CLICKS:
        return clicks
    return replace(days if days.observed < SILENT * days.usual else clicks, is_clear=False)


def _clicks_of(watched: Watched, segment: int | None) -> Clicks:
    """With one delay curve: the one that training measured, or else the model's mean for them."""
    clicks = watched.clicks
    rows = np.flatnonzero((watched.segment == segment) | (segment is None))
    if segment is None or (curve := watched.curves.get(segment)) is None:
        some, times = rows[:: len(rows) // _CURVE_ROWS + 1], np.array(clicks.curve.times)
        shares = watched.arrived(np.repeat(some, len(times)), np.tile(times, len(some)))
        shares = np.average(shares.reshape(len(some), -1), 0, clicks.rate[some])
        curve = replace(clicks.curve, shares=tuple(shares))
    own = (each.name for each in fields(clicks) if each.name not in ("curve", "model"))
    columns = {name: getattr(clicks, name)[rows] for name in own}
    return replace(clicks, curve=curve, model=RowModel(clicks.model.cvr), **columns)


def _gain(counts: Floats, direction: int) -> Floats:
    """The Poisson log-likelihood ratio of a change that way, from observed and expected."""
    count, usual = np.maximum(counts, 1e-9)
    return (count * np.log(count / usual) - count + usual) * (direction * (count - usual) > 0)


def _likeliest_run(counts: Floats, direction: int, watched: int) -> tuple[float, int, int]:
    """Its `_gain`, its first period and one past its last, from counts `(2, periods)`."""
    first, stop = np.triu_indices(counts.shape[1] + 1, 1)
    totals = np.pad(counts.cumsum(1), ((0, 0), (1, 0)))
    gain = _gain(totals[:, stop] - totals[:, first], direction) - _ENDED * (first > 0)
    # Among runs that differ only by periods with nothing due, the shortest wins.
    best = (gain - _UNSEEN * (stop > watched) - 0.02 * (stop - first)).argmax()
    return float(gain[best]), int(first[best]), int(stop[best])
