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
SCALES, _SCALE_ODDS = np.array([1.0, 4.0]), np.log([0.9, 0.1])
"""One event in ten is far larger than usual, such as a campaign that stops converting."""
OUTAGE = -1.1
"""A fall to under a third of the usual count."""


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
        from scipy.linalg import lapack  # Here, as a service that only scores has no SciPy.

        least = max(1e-9 * self.kernel.diagonal().max(), 1e-12)
        lower, order, rank, _ = lapack.dpstrf(self.kernel, least, lower=True)
        return np.tril(lower)[np.argsort(order), :rank]

    def variance(self, now: float, information: Floats, score: Floats) -> float:
        """The mean of the possible variances, each weighted by its prior and its evidence.

        With the information `A` and the score `z` along the `root`, adding `c` to the variance
        adds `(c z' (I + c A)^-1 z - log det(I + c A)) / 2` to the log evidence.

        Args:
            now: The variance under which the other two were found.
            information, score: Of the axis's values, with all effects integrated out.
        """
        variances = self.least**2 + (self.usual * _SIZES) ** 2
        evidence = _evidence(
            self.root.T @ information @ self.root, score @ self.root, variances - now
        )
        belief = np.exp(evidence - evidence.max()) * _SIZE_PRIOR
        return float(belief @ variances / belief.sum())


def _evidence(information: Floats, score: Floats, changes: Floats) -> Floats:
    """For each of the ascending changes `c`, summed over the segments.

    One rotation makes `A` tridiagonal and turns `z` onto the last axis, at a fifth of the cost of
    eigenvectors. The pivots of `I + c A` then give the determinant, and the last one the inverse.
    """
    from scipy.linalg import lapack

    segments, size = score.shape
    if not size:
        return np.zeros(len(changes))
    bordered = np.zeros((segments, size + 1, size + 1))
    bordered[:, :-1, :-1], bordered[:, -1, :-1] = information, score
    diagonal, beside = np.zeros((2, segments, size))
    for at, matrix in enumerate(bordered):
        _, found, beside[at], *_ = lapack.dsytrd(matrix.T, overwrite_a=True)
        diagonal[at] = found[:-1]
    squares, beside[:, -1] = beside[:, -1] ** 2, 0
    # All are solved as one system. Only the least variance can be singular, so it goes last.
    scale = changes[::-1, None, None] * (1 - 1e-6)
    pivots = lapack.dpttrf((1 + scale * diagonal).ravel(), (scale * beside).ravel()[:-1])[0]
    pivots = np.maximum(pivots, 1e-12).reshape(len(changes), segments, size)[::-1]
    return (changes * (squares / pivots[..., -1]).sum(1) - np.log(pivots).sum((1, 2))) / 2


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
        size: The usual standard deviation of the amount.
        below: The amount must appear to be below this.
    """

    name: str
    axis: str
    start: Index
    stop: Index
    odds: Floats
    size: float
    below: float = np.inf


def size_evidence(score: Floats, information: Floats, size: Floats | float) -> Floats:
    """For each of `SCALES` of an event's size, on a first axis: its log odds times Bayes factor.

    The amount is normal with that standard deviation, against being 0.
    """
    shape = -1, *[1] * np.ndim(score)
    spread = SCALES.reshape(shape) * size
    gain = spread**2 * np.maximum(information, 0)
    return ((spread * score) ** 2 / (1 + gain) - np.log(1 + gain)) / 2 + _SCALE_ODDS.reshape(shape)


def log_bayes_factor(score: Floats, information: Floats, size: Floats | float) -> Floats:
    usual, large = size_evidence(score, information, size)
    # This is `logaddexp`, which NumPy does not vectorise.
    return np.maximum(usual, large) + np.log(1 + np.exp(-np.minimum(np.abs(usual - large), 40)))


def steps(name: str, axis: str, bins: Bins, rate: float, size: float) -> Events:
    """Changes that last, from some period on into the future; `rate` of them in a period."""
    stop = np.flatnonzero(bins.starts > 0)
    return Events(name, axis, 0 * stop, stop, rate * bins.widths[stop - 1], size)


def episodes(name: str, axis: str, bins: Bins, rate: float, size: float, longest: float) -> Events:
    """Changes that pass. `rate` of them begin in a period, and one in `n**2` lasts `n` or more.

    One that is not over, or only just, is ever less likely to be passing: by a factor of `e` in
    every five periods that it has lasted.
    """
    start, stop = np.triu_indices(len(bins) + 1, 1)
    kept = (bins.edges[start] >= 0) & (bins.edges[stop] - bins.edges[start] <= longest)
    start, stop = start[kept], stop[kept]
    since, length = bins.edges[start], bins.edges[stop] - bins.edges[start]
    # Where bins are wide, a candidate stands for many starts and lengths.
    share = np.where(since > 0, 2 * bins.widths[start] / (length + 1.5), 1.0)
    share *= np.where(since <= length / 5, np.exp(np.maximum((1 - length) / 5, -50)), 1)
    return Events(name, axis, start, stop, rate * bins.widths[stop - 1] * share / length**2.0, size)


def outages(name: str, axis: str, bins: Bins, rate: float, shortest: float) -> Events:
    """Long episodes that are well over, and in which under a third of the usual count came."""
    every = episodes(name, axis, bins, rate, 2.5, np.inf)
    since, length = bins.edges[every.start], bins.edges[every.stop] - bins.edges[every.start]
    kept = (length > shortest) & (since > length / 5)
    return Events(
        name, axis, every.start[kept], every.stop[kept], every.odds[kept], every.size, OUTAGE
    )
