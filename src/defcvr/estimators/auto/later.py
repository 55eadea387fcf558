"""The judge of `auto`'s choices on a log: the clicks that followed an earlier day."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from defcvr.data.table import Codes, Floats, Index
from defcvr.estimators.additive.clumps import click_days
from defcvr.estimators.likelihood import Rows

_LEVELLING_STEPS, _SETTLED = 3, 0.03
"""Of Fisher scoring. After a step that small, the level is off by under a thousandth."""


@dataclass(frozen=True)
class Later(Rows):
    """Every model is judged at its best level, since the cohort model sets that afterwards."""

    @cached_property
    def codes(self) -> Codes:
        return self.table.wide_codes()

    @cached_property
    def _days(self) -> Index:
        return click_days(self.table)

    def losses(self, logits: Floats | float) -> Floats:
        for _ in range(_LEVELLING_STEPS):
            logits = logits + (step := self.level_step(logits))
            if abs(step) < _SETTLED:
                break
        return super().losses(logits)

    def evidence(self, gains: Floats) -> float:
        """The sum of the rows' gains in log likelihood, over their design effect."""
        centred = gains - self.weight * (gains.sum() / self.weight.sum())
        return float(gains.sum() / self._design_effect(centred, centred @ centred))

    def _design_effect(self, values: Floats, variance: float) -> float:
        """How many times more the days' sums vary than they would if rows were independent."""
        return max(float(np.square(np.bincount(self._days, values)).sum() / (variance + 1e-12)), 1)

    def slopes(self, terms: list[Floats], means: Floats, spreads: Floats) -> Floats:
        """The posterior mode of the terms' coefficients in the logit, under normal priors."""
        design = np.column_stack([np.ones(len(self.table)), *(t - t.mean() for t in terms)])
        start, precision = np.r_[self.intercept(), means], np.diag(np.r_[10, spreads] ** -2.0)
        slopes = start.copy()
        for _ in range(12):  # Fisher scoring.
            score, curvature = self.derivatives(design @ slopes)
            information, scores = (design.T * curvature) @ design, design.T * score
            scores -= np.outer(scores.sum(1), curvature / curvature.sum())
            clumping = max(map(self._design_effect, scores[1:], information.diagonal()[1:]))
            pull = score @ design / clumping - precision @ (slopes - start)
            step = np.linalg.solve(information / clumping + precision, pull).clip(-1, 1)
            slopes += step
            if np.abs(step).max() < 1e-3:
                break
        return slopes[1:]
