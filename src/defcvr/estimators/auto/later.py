"""The judge of `auto`'s choices on a log: the clicks that followed an earlier day."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from defcvr.data.table import Floats, Index
from defcvr.estimators.additive.clumps import click_days
from defcvr.estimators.boosted.growing import Rows
from defcvr.metrics.scores import log_losses

_LEVELLING_STEPS = 3
"""Of Fisher scoring. A model's level is off by much less than a logit."""


@dataclass(frozen=True)
class Later(Rows):
    """Every model is judged at its best level, since the cohort model sets that afterwards."""

    @cached_property
    def _days(self) -> Index:
        return click_days(self.table)

    def losses(self, logits: Floats | float) -> Floats:
        """Each row's, times its weight."""
        for _ in range(_LEVELLING_STEPS):
            logits = logits + self.level_step(logits)
        return self.weight * log_losses(self.cvr(logits) * self.arrived, self.table.converted)

    def loss(self, logits: Floats | float) -> float:
        return float(self.losses(logits).sum() / self.weight.sum())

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
            gradient, curvature = self.derivatives(design @ slopes)
            information, scores = (design.T * curvature) @ design, design.T * gradient
            scores -= np.outer(scores.sum(1), curvature / curvature.sum())
            clumping = max(map(self._design_effect, scores[1:], information.diagonal()[1:]))
            pull = gradient @ design / clumping + precision @ (slopes - start)
            slopes -= np.linalg.solve(information / clumping + precision, pull).clip(-1, 1)
        return slopes[1:]
