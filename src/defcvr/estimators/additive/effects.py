"""The terms of the pilot's additive model, each of which finds its own prior."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy.special import expit, logit, logsumexp, softmax

from defcvr.data.encoder import FIRST, MISSING
from defcvr.data.table import Floats, Index
from defcvr.estimators.additive.clumps import Cells

Smooth = Literal["rank", "frequency"] | None
_SPREADS = np.geomspace(0.01, 3.0, 40)
"""The standard deviations that a field's effects may have."""
_SPREAD_PRIOR = np.log(softmax(np.log(_SPREADS) / 2 - _SPREADS))
"""Gamma(1/2, 1): most fields matter little, and few move the logit by more than 1."""
_LEAST_SPREAD = 0.002
"""It keeps the penalty on a useless field finite."""
_SLOPE_SPREAD = 0.3
"""The prior standard deviation of each coefficient of the smooth function, in logits."""
_CLUMP_UPDATES = (0, 2, 4)
"""At these steps the clumps' variance is found anew. By the last it has settled."""
_SHARES = expit(np.linspace(-8, 5, 60))
"""The shares of the fields that may have an effect at all."""


@dataclass(frozen=True)
class Sparsity:
    """The chance, before seeing a field, that it has `own` effects, and a `smooth` one.

    Each of 500 useless fields shows a little effect by chance, and together they drown the rest.
    So these shares are learned from all the fields together.
    """

    own: float = 0.5
    smooth: float = 0.5

    @classmethod
    def of(cls, terms: "list[Effects]") -> "Sparsity":
        own = _share([term.own_evidence for term in terms])
        return cls(own, _share([term.smooth_evidence for term in terms if term.basis.size]))


def _share(evidence: list[float]) -> float:
    """The posterior mean from log Bayes factors, under a Beta(2, 1) prior: users name features
    that they expect to matter."""
    likelihood = np.logaddexp(np.log1p(-_SHARES), np.add.outer(evidence, np.log(_SHARES))).sum(0)
    return float(softmax(likelihood + np.log(_SHARES**2 * (1 - _SHARES))) @ _SHARES)


class Effects:
    """A value for each code, added to the logit.

    The values are normal around a smooth function of the code's `rank` or `frequency`, or else
    around 0.

    Attributes:
        own_evidence, smooth_evidence: The log Bayes factors for a spread, and for that function.
        relevance: The chance that the field has either.
    """

    def __init__(self, cells: Cells, smooth: Smooth = None) -> None:
        size = cells.size
        self.cells, self.values, self._updates = cells, np.zeros(size), 0
        self.spread, self.centres = 0.3, np.zeros(size)
        self.own_evidence, self.smooth_evidence, self.relevance = 0.0, 0.0, 1.0
        if smooth == "rank":
            position = np.linspace(-1, 1, size - FIRST)
            self.basis = np.zeros((size, 4))
            self.basis[FIRST:, :3] = np.polynomial.legendre.legvander(position, 3)[:, 1:]
            self.basis[MISSING, 3] = 3
        elif smooth and size >= FIRST + 30:
            frequency = np.log1p(np.bincount(self.codes(), minlength=size))
            # Rare and unseen values are the least frequent, however many rows they add up to.
            frequency[:FIRST] = np.quantile(frequency[FIRST:], 0.02)
            frequency[MISSING] = frequency[FIRST:].mean()
            frequency = (frequency - frequency[FIRST:].mean()) / (frequency[FIRST:].std() + 0.5)
            self.basis = np.column_stack([frequency, np.maximum(frequency, 0)])
        else:
            self.basis = np.zeros((size, 0))

    def codes(self, rows: slice = slice(None)) -> Index:
        return self.cells.code.take(self.cells.index[rows])

    def _estimates(self, residual: Floats, curvature: Floats) -> tuple[Floats, Floats]:
        """Each code's value going by its own rows alone, and the inverse of its variance."""
        cells = self.cells
        score, information = cells.sums(residual), cells.sums(curvature)
        if self._updates in _CLUMP_UPDATES:
            cells.fit_variance(score, information)
        share = cells.share(information)
        information = cells.pooled(share * information) + 1e-9
        return self.values + cells.pooled(share * score) / information, information

    def design_effects(self, curvature: Floats) -> Floats:
        """For each code, how many times its rows overstate what they tell of later days."""
        cells, information = self.cells, self.cells.sums(curvature)
        held = cells.pooled(cells.share(information) * information)
        return (cells.pooled(information) + 1e-9) / (held + 1e-9)

    def update(self, residual: Floats, curvature: Floats, prior: Sparsity) -> tuple[float, Floats]:
        """Takes a step, and returns the change of the intercept and of each row's logit."""
        level, values = self._posterior(*self._estimates(residual, curvature), prior)
        # Far from the optimum, a full Newton step on a logit overshoots.
        change = np.clip(values - self.values, -1, 1)
        self.values += change
        self._updates += 1
        shift = float(np.clip(level, -1, 1))
        return shift, (change + shift).take(self.cells.code).take(self.cells.index)

    def _posterior(
        self, estimate: Floats, information: Floats, prior: Sparsity
    ) -> tuple[float, Floats]:
        """The common level and the shrunken values, from each code's own noisy estimate."""
        trust = 1 / (1 / information + self.spread**2)
        design = (self.basis - trust @ self.basis / trust.sum()) * _SLOPE_SPREAD
        precision, score = (
            (design.T * trust) @ design + np.eye(len(design.T)),
            trust * estimate @ design,
        )
        slopes = np.linalg.solve(precision, score)
        self.smooth_evidence = float(slopes @ score - np.linalg.slogdet(precision)[1]) / 2
        smooth = expit(logit(prior.smooth) + self.smooth_evidence)
        self.centres = self.basis @ slopes * (_SLOPE_SPREAD * smooth)
        level = float(trust @ (estimate - self.centres) / trust.sum())

        deviation = estimate - level - self.centres
        evidence = _evidence(deviation, information) + _SPREAD_PRIOR
        self.own_evidence = float(logsumexp(evidence))
        own = expit(logit(prior.own) + self.own_evidence)
        self.relevance = float(max(own, smooth * bool(self.basis.size)))
        # The posterior mean, since a field of few codes says little about its own spread.
        self.spread = max(
            float(np.exp(softmax(evidence) @ np.log(_SPREADS)) * own**0.5), _LEAST_SPREAD
        )
        return level, self.centres + deviation * information / (information + self.spread**-2)

    def gain(self, residual: Floats, curvature: Floats) -> float:
        """By how much the log marginal likelihood would rise if this term were added."""
        return float(_evidence(*self._estimates(residual, curvature)).max())


def _evidence(deviation: Floats, information: Floats) -> Floats:
    """The log marginal likelihood of each of `_SPREADS`, less that of no spread at all."""
    used = np.flatnonzero(information > 1e-6)
    stride = len(used) // 20_000 + 1
    deviation, information = deviation[used[::stride], None], information[used[::stride], None]
    ratio = information * _SPREADS**2
    return stride * (deviation**2 * information * ratio / (1 + ratio) - np.log1p(ratio)).sum(0) / 2
