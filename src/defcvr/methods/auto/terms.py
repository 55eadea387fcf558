"""The terms of the pilot's additive model, each of which finds its own prior."""

from abc import ABC, abstractmethod
from typing import Literal

import numpy as np

from defcvr.data.curve import DelayCurve
from defcvr.data.encoder import FIRST, MISSING
from defcvr.data.table import Floats, Index

_PERIODS = 48
_PACE_NOISE = 0.1
"""The relative error in a period's share arrived, when that share is one half."""
_SPREADS = np.geomspace(0.01, 3.0, 40)
"""The standard deviations that a field's effects may have."""


class Term(ABC):
    """A value for each level of `index`, added to the logit."""

    def __init__(self, index: Index, size: int) -> None:
        self.index, self.values = np.asarray(index, np.intp), np.zeros(size)

    def estimates(self, residual: Floats, curvature: Floats) -> tuple[Floats, Floats]:
        """Each level's value going by its own rows alone, and the inverse of its variance."""
        information = np.bincount(self.index, curvature, len(self.values)) + 1e-9
        slope = np.bincount(self.index, residual, len(self.values))
        return self.values + slope / information, information

    def update(self, residual: Floats, curvature: Floats) -> tuple[float, Floats]:
        """Takes a step, and returns the change of the intercept and of each value."""
        level, values = self.posterior(*self.estimates(residual, curvature))
        # Far from the optimum, a full Newton step on a logit overshoots.
        change = np.clip(values - self.values, -1, 1)
        self.values += change
        return float(np.clip(level, -1, 1)), change

    @abstractmethod
    def posterior(self, estimate: Floats, information: Floats) -> tuple[float, Floats]:
        """The common level and the shrunken values, from each level's own noisy estimate."""


class Effects(Term):
    """Normal around a smooth function of the code's `rank` or `frequency`, or else around 0."""

    def __init__(
        self, codes: Index, size: int, smooth: Literal["rank", "frequency"] | None = None
    ) -> None:
        super().__init__(codes, size)
        self.spread, self.centres = 0.3, np.zeros(size)
        if smooth == "rank":
            position = np.linspace(-1, 1, size - FIRST)
            self.basis = np.zeros((size, 4))
            self.basis[FIRST:, :3] = np.polynomial.legendre.legvander(position, 3)[:, 1:]
            self.basis[MISSING, 3] = 3
        elif smooth and size >= FIRST + 30:
            frequency = np.log1p(np.bincount(self.index, minlength=size))
            # Rare and unseen values are the least frequent, however many rows they add up to.
            frequency[:FIRST] = np.quantile(frequency[FIRST:], 0.02)
            frequency[MISSING] = frequency[FIRST:].mean()
            frequency = (frequency - frequency[FIRST:].mean()) / (frequency[FIRST:].std() + 0.5)
            self.basis = np.column_stack([frequency, np.maximum(frequency, 0)])
        else:
            self.basis = np.zeros((size, 0))

    def posterior(self, estimate: Floats, information: Floats) -> tuple[float, Floats]:
        trust = 1 / (1 / information + self.spread**2)
        design = np.column_stack([np.ones(len(estimate)), self.basis])
        ridge = np.diag([1e-9] + [1 / 0.3**2] * self.basis.shape[1])
        level, *slopes = np.linalg.solve(
            (design.T * trust) @ design + ridge, design.T @ (trust * estimate)
        )
        self.centres = self.basis @ slopes
        deviation = estimate - level - self.centres
        evidence = _evidence(deviation, information)
        # The posterior mean, since a field of few codes says little about its own spread.
        belief = np.exp(evidence - evidence.max()) * np.sqrt(_SPREADS) * np.exp(-_SPREADS)
        self.spread = float(np.exp(np.average(np.log(_SPREADS), weights=belief)))
        return level, self.centres + deviation * information / (information + self.spread**-2)

    def gain(self, residual: Floats, curvature: Floats) -> float:
        """By how much the log marginal likelihood would rise if this term were added."""
        return float(_evidence(*self.estimates(residual, curvature)).max())


def _evidence(deviation: Floats, information: Floats) -> Floats:
    """The log marginal likelihood of each of `_SPREADS`, less that of no spread at all."""
    used = np.flatnonzero(information > 1e-6)
    stride = len(used) // 20_000 + 1
    deviation, information = deviation[used[::stride], None], information[used[::stride], None]
    ratio = information * _SPREADS**2
    return stride * (deviation**2 * information * ratio / (1 + ratio) - np.log1p(ratio)).sum(0) / 2


class Trend(Term):
    """A random walk over click time, beside noise that each period has to itself.

    An immature period's rate is scaled up from its early conversions, and real delays quicken and
    slow from week to week. So the less of a period has arrived, the less it is believed.
    """

    def __init__(self, elapsed: Floats, curve: DelayCurve) -> None:
        step = max(float(elapsed.max()) / _PERIODS, curve.clock.resolution)
        self.step = float(np.ceil(step)) if step > 0.5 else step
        index = np.maximum(np.ceil(elapsed / self.step) - 1, 0).astype(np.intp)
        super().__init__(index, int(index.max()) + 1)
        self.times = (np.arange(len(self.values)) + 0.5) * self.step
        arrived = np.maximum(curve.arrived(self.times), 1e-3)
        doubt = _PACE_NOISE * np.sqrt((1 - arrived) / arrived)
        apart = np.abs(np.subtract.outer(self.times, self.times)) / curve.quantile(0.5)
        self.pace = np.outer(doubt, doubt) * np.exp(-apart)

    def posterior(self, estimate: Floats, information: Floats) -> tuple[float, Floats]:
        time = np.arange(len(estimate)) / len(estimate)
        walk, best = np.minimum.outer(time, time), (-np.inf, 0.0, np.zeros(len(time)))
        for size in (0.0, 0.05, 0.1, 0.2, 0.4, 0.8, 1.6):
            for noise in (0.0, 0.03, 0.06, 0.12, 0.25):
                covariance = 1 + size**2 * walk + self.pace + np.diag(1 / information + noise**2)
                solved = np.linalg.solve(covariance, estimate)
                # A drift must beat none clearly: the newest rows, which set it, say the least.
                evidence = -(np.linalg.slogdet(covariance)[1] + estimate @ solved) / 2 - 2 * (
                    size > 0
                )
                if evidence > best[0]:
                    best = evidence, solved.sum(), size**2 * walk @ solved
        return best[1], best[2]

    def drift(self) -> list[list[float]]:
        if np.abs(self.values).max() < 1e-9:
            return []
        return np.column_stack([self.times, self.values - self.values[0]]).tolist()
