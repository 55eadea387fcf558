"""The terms of the pilot's additive model, each of which finds its own prior."""

import math
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
from scipy.special import expit, logit, softmax

from defcvr.data.encoder import FIRST, MISSING, Encoder, Numeric
from defcvr.data.table import Floats, Index, Table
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
_CLUMP_UPDATES = (0, 2)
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
    def of(cls, terms: "Sequence[Effects]") -> "Sparsity":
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
        step: The most that the last update moved a row.
    """

    def __init__(self, cells: Cells, smooth: Smooth = None) -> None:
        size = cells.size
        self.cells, self.values, self._updates = cells, np.zeros(size), 0
        self.spread, self.centres = 0.3, np.zeros(size)
        self.own_evidence, self.smooth_evidence, self.relevance = 0.0, 0.0, 1.0
        self.step = 0.0
        self._precision: Floats | None = None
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

    def __copy__(self) -> Self:
        """One that can be updated on its own. It shares the rows' cells."""
        other = object.__new__(type(self))
        vars(other).update(vars(self), cells=copy(self.cells))
        return other

    def start_from(self, other: "Effects") -> Floats:
        """Takes over a fit to other rows, and returns each row's effect."""
        self.values, self.spread, self._updates = other.values, other.spread, _CLUMP_UPDATES[-1]
        return self._by_row(self.values)

    def clear(self) -> Floats:
        """Sets the values to 0, and returns each row's effect before."""
        before, self.values = self.values, np.zeros_like(self.values)
        return self._by_row(before)

    def _by_row(self, values: Floats) -> Floats:
        return values.take(self.cells.code).take(self.cells.index)

    def codes(self, rows: Index | slice = slice(None)) -> Index:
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
        cells = self.cells
        return (cells.pooled(cells.sums(curvature)) + 1e-9) / (cells.held(curvature) + 1e-9)

    def update(self, residual: Floats, curvature: Floats, prior: Sparsity) -> tuple[float, Floats]:
        """Takes a step, and returns the change of the intercept and of each row's logit."""
        if self._precision is None:
            shift, change = self._move(
                *self._posterior(*self._estimates(residual, curvature), prior)
            )
        else:
            shift, change = self.settle(self.cells.sums(residual), self.cells.sums(curvature))
        return shift, self._by_row(change)

    def fix_prior(self, curvature: Floats) -> None:
        """From here on every row counts in full, and the clumps only make the prior firmer.

        Weighting a clump down finds the prior. But the effects are to be right for the mean row,
        and the rows of large clumps may differ from the others.
        """
        self._precision = self.design_effects(curvature) / self.spread**2
        self.cells = Cells(self.codes(), self.cells.size)

    def settle(self, score: Floats, information: Floats) -> tuple[float, Floats]:
        """As `update` under the fixed prior, but from and for each code."""
        assert self._precision is not None
        deviation = self.values - self.centres + score / (information + 1e-9)
        kept = (information + 1e-9) / (information + self._precision)
        level = float(np.average(deviation, weights=kept * self._precision))
        return self._move(level, self.centres + kept * (deviation - level))

    def _move(self, level: float, values: Floats) -> tuple[float, Floats]:
        # Far from the optimum, a full Newton step on a logit overshoots.
        change, shift = np.clip(values - self.values, -1, 1), min(max(level, -1.0), 1.0)
        self.values, self.step = self.values + change, float(np.abs(change + shift).max())
        self._updates += 1
        return shift, change + shift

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
        belief = np.exp(evidence - evidence.max())
        self.own_evidence = float(evidence.max()) + math.log(belief.sum())
        own = expit(logit(prior.own) + self.own_evidence)
        self.relevance = float(max(own, smooth * bool(self.basis.size)))
        # The posterior mean, since a field of few codes says little about its own spread.
        spread = math.exp(belief @ np.log(_SPREADS) / belief.sum())
        self.spread = max(spread * math.sqrt(own), _LEAST_SPREAD)
        return level, self.centres + deviation * information / (information + self.spread**-2)

    def gain(self, residual: Floats, curvature: Floats) -> float:
        """By how much the log marginal likelihood would rise if this term were added."""
        gain = _evidence(*self._estimates(residual, curvature), _SPREADS[::3]).max()
        self._updates = max(self._updates, 1)  # The clumps are known now.
        return float(gain)


def field_effects(table: Table, encoder: Encoder, days: Index | None) -> list[Effects]:
    """For each field. Without `days`, the rows are ratings, whose effects follow the frequency."""
    text: Smooth = "frequency" if days is None else None
    return [
        Effects(Cells(column, field.size, days), "rank" if isinstance(field, Numeric) else text)
        for column, field in zip(table.codes().T, encoder.fields, strict=False)
    ]


def coarse_first(terms: Sequence[Effects]) -> list[Effects]:
    """In this order, a field takes what it shares with the fields nested in it."""
    return sorted(terms, key=lambda term: len(term.values))


def _evidence(deviation: Floats, information: Floats, spreads: Floats = _SPREADS) -> Floats:
    """The log marginal likelihood of each spread, less that of no spread at all."""
    used = np.flatnonzero(information > 1e-6)
    stride = len(used) // 20_000 + 1
    deviation, information = deviation[used[::stride]], information[used[::stride]]
    ratio = np.multiply.outer(spreads**2, information, dtype=np.float32)
    growth = 1 + ratio
    ratio /= growth
    fit = ratio @ (deviation**2 * information).astype(np.float32)
    return stride * (fit - np.log(growth, out=growth).sum(1, dtype=np.float64)) / 2
