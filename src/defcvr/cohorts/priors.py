"""The two kinds of prior that an axis's values can have: normal effects, and rare events."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from defcvr.cohorts.bins import Bins
from defcvr.data.table import Floats, Index

_SIZES = np.append(0, np.geomspace(0.1, 60, 24))
"""The standard deviations that an effect may have, as multiples of its usual one."""
_SIZE_PRIOR = _SIZES * (1 + _SIZES / 3) ** -5
_SIZE_PRIOR[0] = _SIZE_PRIOR.sum()
"""Even odds that the effect is absent; else a Lomax distribution of mean 1, whose tail is long."""


@dataclass(frozen=True)
class Effect:
    """Values on an axis, normal with covariance `variance * kernel`.

    Attributes:
        usual: The standard deviation to expect before seeing the log, which then decides.
        least: A standard deviation that it has in any case.
    """

    name: str
    axis: str
    kernel: Floats
    usual: float = 0.0
    least: float = 0.0

    @cached_property
    def root(self) -> Floats:
        """`root @ root.T` is the kernel."""
        values, vectors = np.linalg.eigh(self.kernel)
        kept = values > max(1e-9 * values[-1], 1e-12)
        return vectors[:, kept] * np.sqrt(values[kept])

    def variance(self, now: float, information: Floats, score: Floats) -> float:
        """The mean of the possible variances, each weighted by its prior and its evidence.

        With `(l, z)` the eigenvalues of the information and the score along their vectors, adding
        `c` to the variance adds `sum(c z**2 / (1 + c l) - log(1 + c l)) / 2` to the log evidence.

        Args:
            now: The variance under which the other two were found.
            information, score: Of the axis's values, with all effects integrated out.
        """
        values, vectors = np.linalg.eigh(self.root.T @ information @ self.root)
        along = ((score @ self.root)[:, None] @ vectors).ravel()
        variances = self.least**2 + (self.usual * _SIZES) ** 2
        change = (variances - now)[:, None]
        ratio = np.maximum(1 + change * np.maximum(values.ravel(), 0), 1e-12)
        evidence = (change * along**2 / ratio - np.log(ratio)).sum(1) / 2
        belief = np.exp(evidence - evidence.max()) * _SIZE_PRIOR
        return float(belief @ variances / belief.sum())


def constant(bins: Bins) -> Floats:
    return np.ones((len(bins), len(bins)))


def independent(bins: Bins) -> Floats:
    """Each period has a value of its own, and a bin the mean of its periods'."""
    return np.diag(1 / bins.widths)


def smooth(times: Floats, length: float) -> Floats:
    """A curve that is nearly straight over less than `length`, and bends over more."""
    return np.exp(-np.square(np.subtract.outer(times, times) / length) / 2)


def reverting(bins: Bins, memory: float) -> Floats:
    """The bins' means of a process whose correlation is `exp(-distance / memory)`."""
    width = bins.widths / memory
    gap = np.abs(np.subtract.outer(bins.middles, bins.middles)) / memory
    gap = np.maximum(gap - np.add.outer(width, width) / 2, 0)
    mean = -np.expm1(-width) / width
    kernel = np.outer(mean, mean) * np.exp(-gap)
    np.fill_diagonal(kernel, 2 * (1 - mean) / width)
    return kernel


@dataclass(frozen=True)
class Events:
    """Things that may have happened: each adds one amount to the bins from `start` to `stop`.

    Attributes:
        odds: Of each, before seeing the log.
        size: The standard deviation of the amount.
    """

    name: str
    axis: str
    start: Index
    stop: Index
    odds: Floats
    size: float


def log_bayes_factor(score: Floats, information: Floats, size: Floats | float) -> Floats:
    """For an amount that is normal with the standard deviation `size`, against its being 0."""
    gain = size**2 * np.maximum(information, 0)
    return ((size * score) ** 2 / (1 + gain) - np.log1p(gain)) / 2


def steps(name: str, axis: str, bins: Bins, rate: float, size: float) -> Events:
    """Changes that last, from some period on into the future; `rate` of them in a period."""
    stop = np.flatnonzero(bins.starts > 0)
    return Events(name, axis, 0 * stop, stop, rate * bins.widths[stop - 1], size)


def episodes(name: str, axis: str, bins: Bins, rate: float, size: float) -> Events:
    """Changes that pass. `rate` of them begin in a period, and one in `n**2` lasts `n` or more.

    One that is not over yet is ever less likely to be passing, by a factor of `e` each week.
    """
    start, stop = np.triu_indices(len(bins) + 1, 1)
    start, stop = (each[bins.edges[start] >= 0] for each in (start, stop))
    length = (bins.edges[stop] - bins.edges[start]).astype(float)
    # Where bins are wide, a candidate stands for many starts and lengths.
    over = 2 * bins.widths[start] / (length + 1.5)
    share = np.where(bins.edges[start] > 0, over, np.exp(np.maximum((1 - length) / 7, -50)))
    return Events(name, axis, start, stop, rate * bins.widths[stop - 1] * share / length**2, size)
