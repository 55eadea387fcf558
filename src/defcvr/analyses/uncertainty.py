"""How far the conversions still to come may be from their forecast.

The variance of a group's total adds up:

1. chance: each open click converts or does not;
2. estimation: the rate and the delay curve, bootstrapped together;
3. how much more than by chance the log's click days stray from the model, and for how long;
4. the same for the days on which conversions happen;
5. for groups other than click days, what is not known about each group's own rate and delay.

Parts 2 to 4 are covariances, between ages of clicks, of the factor by which the forecast is off.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.linalg import toeplitz
from scipy.sparse import csr_array
from scipy.special import gammaincinv

from defcvr.data.curve import DelayCurve, estimate_curve
from defcvr.data.table import Flags, Floats, Index, Table

LEVEL = 0.9
_REPEATS = 100
_MOST_RESAMPLED = 30_000
_MOST_AGES = 128
_MOST_PERIODS = 1024
_PRIOR_CONVERSIONS = 10.0
"""What regularisation is worth to a small group, in conversions of its own."""
_TAIL_ERROR = 0.5
"""The relative error of the part of the delay curve that is extrapolated."""


def sums(group: Index, values: np.ndarray, groups: int = 0) -> Floats:
    return np.bincount(group, values, groups).astype(np.float64)


@dataclass(frozen=True)
class Outlook:
    """A model's view of the clicks before the cut-off.

    Attributes:
        arrived: The chance that a click's conversion, if it has one, has come.
        pending: The chance that it converts still; 0 if it has converted or is mature.
    """

    clicks: Table
    curve: DelayCurve
    cvr: Floats
    arrived: Floats
    pending: Floats

    @cached_property
    def weight(self) -> Floats:
        given = self.clicks.weight
        return np.ones(len(self.clicks)) if given is None else given.astype(np.float64)

    @cached_property
    def immature(self) -> Flags:
        return self.clicks.elapsed < self.curve.clock.maturity

    def bounds(self, group: Index, own_rates: bool) -> tuple[Floats, Floats]:
        """The interval of each group's conversions to come. `own_rates` adds part 5."""
        weight, pending, rows = self.weight, self.pending, np.flatnonzero(self.immature)
        mean = sums(group, weight * pending)
        variance = sums(group, weight**2 * pending * (1 - pending))
        if not mean.any():
            return mean, mean
        ages = np.minimum(self._age[rows], _MOST_AGES - 1)
        mass = csr_array(((weight * pending)[rows], (group[rows], ages)), (len(mean), self._ages))
        for covariance in (self._estimation(), self._click_days(), self._conversion_days()):
            for start in range(0, len(mean), 2**16):
                part = mass[start : start + 2**16]
                form = part.multiply(part @ covariance).sum(1)
                variance[start : start + 2**16] += np.maximum(form, 0)
        if own_rates:
            variance += mean**2 * self._own_rates(group)
        lower, upper = _quantiles(mean, variance, float(np.average(weight, weights=weight)))
        if self.clicks.weight is None:
            lower, upper = np.ceil(lower), np.floor(upper)
        return np.clip(lower, 0, mean), np.clip(upper, mean, sums(group, weight * (pending > 0)))

    @cached_property
    def _period(self) -> float:
        """In days: what the log is summed over. A day, unless delays are very short or long."""
        reach = min(float(self.curve.quantile(0.999)), float(self.clicks.elapsed.max()))
        if reach > 2:
            return math.ceil(reach / _MOST_AGES)
        return max(1 / 24, self.curve.clock.resolution)

    def _periods_ago(self, days: Floats) -> Index:
        """Of something that happened `days` before the cut-off; the earliest share one period."""
        ago = np.ceil((days - self.curve.clock.resolution / 2) / self._period) - 1
        return np.clip(ago, 0, _MOST_PERIODS).astype(np.int32)

    @cached_property
    def _age(self) -> Index:
        return self._periods_ago(self.clicks.elapsed)

    @cached_property
    def _ages(self) -> int:
        return min(int(self._age[self.immature].max()) + 1, _MOST_AGES)

    @cached_property
    def _arrivals(self) -> Floats:
        """The share of a period's conversions that come in that period, in the next, and so on."""
        sample = slice(None, None, len(self.clicks) // 500 + 1)
        offsets = np.minimum(
            self.clicks.elapsed[sample] - self._age[sample] * self._period, self._period
        )
        times = np.arange(2 * _MOST_AGES)[:, None] * self._period + offsets
        return np.diff(self.curve.arrived(times).mean(1), prepend=0)

    def _estimation(self) -> Floats:
        clicks, curve, random = self.clicks, self.curve, np.random.default_rng(0)
        seen = np.flatnonzero(clicks.converted)
        rows = random.choice(seen, min(len(seen), _MOST_RESAMPLED), replace=False)
        delay, elapsed, weight = clicks.delay[rows], clicks.elapsed[rows], self.weight[rows]
        # The rate of the open clicks shows in the immature ones; older ones may have had another.
        recent = self.immature[rows]
        ages = np.minimum(self._age[self.immature], self._ages - 1)
        due = (self.weight * self.cvr)[self.immature]
        volume = sums(ages, due)
        middle = sums(ages, due * clicks.elapsed[self.immature]) / np.maximum(volume, 1e-12)

        # A smaller sample varies more, by a known amount.
        shrink, draws = math.sqrt(len(rows) / len(seen)), []
        for _ in range(_REPEATS):
            times = weight * (1 + shrink * (random.exponential(size=len(rows)) - 1))
            own = estimate_curve(delay, elapsed, curve.clock, times)
            arrived, unmeasured = own.arrived(middle), 1 - own.arrived(own.follow_up)
            tail = np.minimum(1 - arrived, unmeasured) * random.normal(0, _TAIL_ERROR)
            count = times @ recent + shrink * random.exponential(weight.mean())
            draws.append((1 - arrived + tail) * count / max(float(volume @ arrived), 1e-12))
        factors = np.array(draws) / np.maximum(np.mean(draws, 0), 1e-12)
        return np.atleast_2d(np.cov(factors.T))

    def _click_days(self) -> Floats:
        weight, chance = self.weight, self.cvr * self.arrived
        parts = weight * self.clicks.converted, weight * chance, weight**2 * chance * (1 - chance)
        recorded, expected, noise = (sums(self._age, part) for part in parts)
        return _excess(recorded, expected, noise, self._ages)

    def _conversion_days(self) -> Floats:
        clicks, arrivals, weight = self.clicks, self._arrivals, self.weight[self.clicks.converted]
        due = sums(self._age, self.weight * self.cvr)
        expected = np.convolve(due[::-1], arrivals)[: len(due)][::-1]
        ago = self._periods_ago((clicks.elapsed - clicks.delay)[clicks.converted])
        recorded, noise = (sums(ago, part, len(due)) for part in (weight, weight**2))
        # How the conversions still to come from each age of clicks spread over the next periods.
        spread = arrivals[np.arange(self._ages)[:, None] + 1 + np.arange(_MOST_AGES)]
        spread /= np.maximum(spread.sum(1, keepdims=True), 1e-12)
        return spread @ _excess(recorded, expected, noise, _MOST_AGES) @ spread.T

    def _own_rates(self, group: Index) -> Floats:
        """The relative variance of each group's forecast, from its rate and from its delay."""
        chance = self.cvr * self.arrived
        recorded, expected, noise = (
            sums(group, part * self.immature)
            for part in (
                self.weight * self.clicks.converted,
                self.weight * chance,
                self.weight**2 * chance * (1 - chance),
            )
        )
        excess = ((recorded - expected) ** 2 - noise).sum() / max(expected @ expected, 1e-12)
        return max(excess, 0) + 2 / (sums(group, chance) + _PRIOR_CONVERSIONS)


def _excess(recorded: Floats, expected: Floats, noise: Floats, size: int) -> Floats:
    """The covariance of `recorded / expected` among `size` periods in a row, beyond chance."""
    recorded, expected, noise = (part[:_MOST_PERIODS] for part in (recorded, expected, noise))
    products, scale = (
        np.correlate(part, part, "full")[len(part) - 1 :]
        for part in (recorded - expected, expected)
    )
    products[0] -= noise.sum()
    # Long lags have few pairs behind them, and fade out.
    fade = np.maximum(1 - np.arange(len(products)) / (len(products) / 2), 0)
    lags = fade * products / np.maximum(scale, max(scale[0] / 2, 1e-12))
    return toeplitz(np.pad(lags, (0, size))[:size])


def _quantiles(mean: Floats, variance: Floats, unit: float) -> Floats:
    """Of a shifted gamma with the skew of a negative binomial count, each one worth `unit`."""
    variance = np.maximum(variance, 1e-12)
    lean = np.maximum(2 * variance / np.maximum(mean, 1e-12) - unit, 0.01 * unit)
    shape = 4 * variance / lean**2
    tails = np.array([[(1 - LEVEL) / 2], [(1 + LEVEL) / 2]])
    return mean + (gammaincinv(shape, tails) - shape) * lean / 2
