"""Each open click's chance of converting still, and how far sums of those chances may be off.

The variance of a group's conversions to come adds up:

1. chance: each open click converts or does not;
2. the rate of its click days, which `levels.level` reads off the log;
3. the delay curve, bootstrapped;
4. how much more than by chance the days on which conversions happen differ, and for how long;
5. for groups other than click days, what is not known about each group's own rate and delay.

Parts 2 to 4 are covariances, between ages of clicks, of the factor by which the forecast is off.
"""

import math
from functools import cached_property

import numpy as np
from scipy.linalg import toeplitz
from scipy.sparse import csr_array
from scipy.special import gammaincinv

from defcvr.analyses import levels
from defcvr.data.curve import DelayCurve, estimate_curve
from defcvr.data.table import Floats, Index, Table
from defcvr.model import still_converts

LEVEL = 0.9
_REPEATS = 100
_MOST_RESAMPLED = 30_000
_MOST_AGES, _MOST_PERIODS = 96, 192
"""Periods in which conversions still come, and periods of the log that are looked back on."""
_PRIOR_CONVERSIONS = 10.0
"""What regularisation is worth to a small group, in conversions of its own."""
_TAIL_ERROR = 0.5
"""The relative error of the part of the delay curve that is extrapolated."""


def sums(group: Index, values: np.ndarray, groups: int = 0) -> Floats:
    return np.bincount(group, values, groups).astype(np.float64)


class Outlook:
    """The clicks before the cut-off, with a model's rates scaled to fit each click day.

    Args:
        arrived: The chance that a click's conversion, if it has one, has come.

    Attributes:
        pending: The chance that a click converts still; 0 if it has converted or is mature.
    """

    def __init__(self, clicks: Table, curve: DelayCurve, cvr: Floats, arrived: Floats) -> None:
        self.clicks, self.curve, self._arrived = clicks, curve, arrived
        self.weight = np.ones(len(cvr)) if clicks.weight is None else clicks.weight.astype(float)
        self._immature = clicks.elapsed < curve.clock.maturity
        # The log is summed by the day, unless delays are very short or very long.
        reach = min(float(curve.quantile(0.999)), float(clicks.elapsed.max()))
        self._period = (
            math.ceil(reach / _MOST_AGES) if reach > 2 else max(1 / 24, curve.clock.resolution)
        )
        self._age = self._periods_ago(clicks.elapsed)
        self._ages = min(int(self._age.max(where=self._immature, initial=0)) + 1, _MOST_AGES)

        # A busy day for conversions must not pass for a higher rate of the latest clicks.
        lags, cells = self._calendar(cvr)[0], self._by_arrival(cvr)
        self._jolt = math.sqrt(max(lags[0] - lags[1], 0))
        shared = self._jolt**2 * cells @ cells.T
        level, covariance = levels.level(*self._counts(self._age, self.weight, cvr), shared)
        self._level_error = (covariance / np.outer(level, level))[: self._ages, : self._ages]
        self._cvr = np.minimum(cvr * level[self._age], np.maximum(cvr, 0.99))
        pending = still_converts(self._cvr, arrived) * (self._immature & ~clicks.converted)
        # The model has seen which clicks converted, and so rates the open ones too low.
        due = self.weight @ (self._cvr * (1 - arrived) * self._immature)
        self.pending = np.minimum(pending * due / max(self.weight @ pending, 1e-12), 1)

    def bounds(self, group: Index, own_rates: bool) -> tuple[Floats, Floats]:
        """The interval of each group's conversions to come. `own_rates` adds part 5."""
        weight, pending, rows = self.weight, self.pending, np.flatnonzero(self.pending)
        mean = sums(group, weight * pending)
        variance = sums(group, weight**2 * pending * (1 - pending))
        if not mean.any():
            return mean, mean
        ages = np.minimum(self._age[rows], self._ages - 1)
        mass = csr_array(((weight * pending)[rows], (group[rows], ages)), (len(mean), self._ages))
        for covariance in (self._level_error, self._curve_error, self._calendar_error):
            for start in range(0, len(mean), 2**16):
                part = mass[start : start + 2**16]
                form = part.multiply(part @ covariance).sum(1)
                variance[start : start + 2**16] += np.maximum(form, 0)
        if own_rates:
            variance += mean**2 * self._own_error(group)
        lower, upper = _quantiles(mean, variance, float(np.average(weight, weights=weight)))
        if self.clicks.weight is None:
            lower, upper = np.ceil(lower), np.floor(upper)
        return np.clip(lower, 0, mean), np.clip(upper, mean, sums(group, weight * (pending > 0)))

    def _counts(self, group: Index, weight: Floats, cvr: Floats) -> tuple[Floats, Floats, Floats]:
        """Each group's conversions so far: recorded, expected, and their variance by chance."""
        chance = cvr * self._arrived
        return (
            sums(group, weight * self.clicks.converted),
            sums(group, weight * chance),
            sums(group, weight**2 * chance * (1 - chance)),
        )

    def _periods_ago(self, days: Floats) -> Index:
        """Of something that happened `days` before the cut-off; the earliest share one period."""
        ago = np.ceil((days - self.curve.clock.resolution / 2) / self._period) - 1
        return np.clip(ago, 0, _MOST_PERIODS).astype(np.int32)

    @cached_property
    def _curve_error(self) -> Floats:
        clicks, random = self.clicks, np.random.default_rng(0)
        seen = np.flatnonzero(clicks.converted)
        rows = random.choice(seen, min(len(seen), _MOST_RESAMPLED), replace=False)
        delay, elapsed, weight = clicks.delay[rows], clicks.elapsed[rows], self.weight[rows]
        ages = np.minimum(self._age[self._immature], self._ages - 1)
        due = (self.weight * self._cvr)[self._immature]
        volume = sums(ages, due)
        middle = sums(ages, due * clicks.elapsed[self._immature]) / np.maximum(volume, 1e-12)

        ago = self._periods_ago(elapsed - delay)
        # A smaller sample varies more, by a known amount.
        shrink, draws = math.sqrt(len(rows) / len(seen)), []
        for _ in range(_REPEATS):
            times = 1 + shrink * (random.exponential(size=len(rows)) - 1)
            times *= random.lognormal(0, self._jolt, _MOST_PERIODS + 1)[ago]
            curve = estimate_curve(delay, elapsed, self.curve.clock, weight * times)
            arrived, unmeasured = curve.arrived(middle), 1 - curve.arrived(curve.follow_up)
            tail = unmeasured * random.normal(0, _TAIL_ERROR)
            left = 1 - arrived + tail * np.minimum((1 - arrived) / np.maximum(unmeasured, 1e-12), 1)
            # The same conversions so far imply a higher rate if fewer of them were due.
            draws.append(left / max(float(volume @ arrived), 1e-12))
        factors = np.array(draws) / np.maximum(np.mean(draws, 0), 1e-12)
        return np.atleast_2d(np.cov(factors.T))

    @cached_property
    def _arrivals(self) -> Floats:
        """The share of a period's conversions that come in that period, in the next, and so on."""
        elapsed, period = self.clicks.elapsed[:: len(self.clicks) // 500 + 1], self._period
        times = np.arange(_MOST_PERIODS + 1)[:, None] * period + period - (1e-4 - elapsed) % period
        return np.diff(self.curve.arrived(times).mean(1), prepend=0)

    def _by_arrival(self, cvr: Floats) -> Floats:
        """The conversions expected so far, by the period of the click and of the conversion."""
        due = sums(self._age, self.weight * cvr)
        return due[:, None] * np.tril(toeplitz(self._arrivals[: len(due)]))

    def _calendar(self, cvr: Floats) -> Floats:
        """The covariance of the factors by which successive periods bring more conversions."""
        clicks, weight = self.clicks, self.weight[self.clicks.converted]
        expected = self._by_arrival(cvr).sum(0)
        ago = self._periods_ago((clicks.elapsed - clicks.delay)[clicks.converted])
        recorded, noise = (sums(ago, part, len(expected)) for part in (weight, weight**2))
        # Where the earliest clicks share one period, their conversions cannot be dated.
        known = slice(None if len(expected) <= _MOST_PERIODS else _MOST_PERIODS - _MOST_AGES)
        expected *= recorded[known].sum() / max(expected[known].sum(), 1e-12)
        return levels.excess(recorded[known], expected[known], noise[known], _MOST_AGES)

    @cached_property
    def _calendar_error(self) -> Floats:
        spread = self._arrivals[np.arange(self._ages)[:, None] + 1 + np.arange(_MOST_AGES)]
        spread /= np.maximum(spread.sum(1, keepdims=True), 1e-12)
        return spread @ self._calendar(self._cvr) @ spread.T

    def _own_error(self, group: Index) -> Floats:
        """The relative variance of each group's forecast, from its rate and from its delay."""
        recorded, expected, noise = self._counts(group, self.weight * self._immature, self._cvr)
        misfit = ((recorded - expected) ** 2 - noise).sum() / max(expected @ expected, 1e-12)
        return max(misfit, 0) + 2 / (sums(group, self._cvr * self._arrived) + _PRIOR_CONVERSIONS)


def _quantiles(mean: Floats, variance: Floats, unit: float) -> Floats:
    """Of a shifted gamma with the skew of a negative binomial count, each one worth `unit`."""
    variance = np.maximum(variance, 1e-12)
    lean = np.maximum(2 * variance / np.maximum(mean, 1e-12) - unit, 0.01 * unit)
    shape = 4 * variance / lean**2
    tails = np.array([[(1 - LEVEL) / 2], [(1 + LEVEL) / 2]])
    return mean + (gammaincinv(shape, tails) - shape) * lean / 2
