"""A reference that learns nothing but each user's and each item's rate."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from defcvr.config.recipe import Recipe
from defcvr.config.settings import Positive
from defcvr.config.trainer import TrainerConfig
from defcvr.config.trial import Trial
from defcvr.data.dataset import Dataset
from defcvr.data.table import Table
from defcvr.data.weights import worth
from defcvr.errors import NotApplicableError
from defcvr.methods.base import Method, Run
from defcvr.methods.result import Fit
from defcvr.stacking import Setup, StackedAdam


class Counting(Method):
    """Adds up, in log odds, how far each input field's smoothed observed rate is from the mean.

    Args:
        smoothing: How many rows at the mean rate each value is credited with.
    """

    def __init__(self, stack: Setup, recipe: Recipe, *, smoothing: Positive) -> None:
        super().__init__(stack, recipe)
        self.smoothing = smoothing

    @classmethod
    def plan(
        cls,
        recipe: Recipe,
        data: Dataset,
        trials: Sequence[Trial],
        training: TrainerConfig,
        run: Run,
    ) -> list[Fit]:
        # One epoch that moves nothing gives it the same validation and outputs as any method.
        return run(recipe, data, trials, replace(training, max_epochs=1))

    def configure_optimizers(self) -> StackedAdam:
        return StackedAdam(self.stack.decays, torch.zeros(len(self.stack.trials)))

    def prepare(self, data: Dataset) -> Table:
        table = super().prepare(data)
        if self.backbone.linear is None:
            raise NotApplicableError("Counting needs a backbone with biases. Use backbone=logreg.")
        effects, weight = (
            self.backbone.linear.effects,
            worth(replace(self.delay.rows(data), propensity=None)),
        )
        mean = np.average(table.converted, weights=weight)
        tables = effects.weight.data.split(list(effects.sizes))[: len(data.encoder.inputs)]
        for weights, codes in zip(tables, table.codes().T, strict=False):
            seen, count = (
                np.bincount(codes, w, len(weights)) for w in (weight * table.converted, weight)
            )
            rate = torch.tensor((seen + self.smoothing * mean) / (count + self.smoothing))
            weights[:] = (rate.logit() - np.log(mean / (1 - mean)))[:, None]
        return table
