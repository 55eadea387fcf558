"""Backfitting: the terms of a sum take Newton steps in turn, each on what the others leave."""

from collections.abc import Callable, Sequence

import numpy as np

from defcvr.data.table import Floats
from defcvr.estimators.additive.effects import Effects, Sparsity

Derivatives = Callable[[Floats], tuple[Floats, Floats]]
"""From the rows' sums to the score and the information of each."""
_NEARLY_QUADRATIC = 0.5
"""Until some row may have moved this far, the likelihood is taken as quadratic."""


class Backfit:
    """The sums of some rows, such as their logits, which terms improve in turn.

    Args:
        offset: What the sums hold besides the intercept, at the start.
    """

    def __init__(self, derivatives: Derivatives, intercept: float, offset: Floats) -> None:
        self.derivatives_at, self.intercept = derivatives, intercept
        self.sums = np.add(offset, intercept, dtype=np.float64)
        self.sparsity = Sparsity()

    def derivatives(self) -> tuple[Floats, Floats]:
        score, information = self.derivatives_at(self.sums)
        return score.astype(np.float64), information.astype(np.float64)

    def sweep(self, terms: Sequence[Effects], times: int = 1) -> None:
        moved = np.inf
        for term in [*terms] * times:
            if moved > _NEARLY_QUADRATIC:
                (score, information), moved = self.derivatives(), 0.0
            shift, change = term.update(score, information, self.sparsity)
            self.intercept += shift
            self.sums += change
            change *= information
            score -= change
            moved += term.step

    def fit(self, terms: Sequence[Effects], sweeps: int) -> None:
        """Sweeps over all fields, and learns from them how many have an effect at all."""
        for _ in range(sweeps):
            self.sweep(terms)
            self.sparsity = Sparsity.of(terms)
