"""A reference that learns nothing but each user's and each item's rate."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.special import logit

from defcvr.config.recipe import Recipe
from defcvr.config.settings import Positive
from defcvr.config.trial import Trial
from defcvr.data.dataset import Dataset
from defcvr.data.table import Floats, sums
from defcvr.data.weights import worth
from defcvr.estimators.base import Estimator, Fit, FitContext
from defcvr.estimators.delay_use import DelayUse
from defcvr.metrics.scores import log_losses
from defcvr.serving.members import Additive, Fields
from defcvr.serving.predictor import Predictor


class Counting(Estimator):
    """`logit(mean) + sum over input fields of (logit(the value's rate) - logit(mean))`.

    The rates are those observed in the rows that `delay=` chooses. Nothing is corrected.

    Args:
        smoothing: How many rows at the mean rate each value is credited with.
    """

    def __init__(self, recipe: Recipe, *, smoothing: Positive) -> None:
        super().__init__(recipe)
        self.smoothing = smoothing

    def fit(self, data: Dataset, trials: Sequence[Trial], context: FitContext) -> list[Fit]:
        table = replace(DelayUse.of(self.recipe, data).rows(data), propensity=None)
        weight = worth(table)
        mean = np.average(table.converted, weights=weight)
        tables: dict[Fields, Floats] = {}
        for at, field in enumerate(data.encoder.inputs):
            seen = sums(table.field(at), weight * table.converted, field.size)
            count = sums(table.field(at), weight, field.size)
            rate = (seen + self.smoothing * mean) / (count + self.smoothing)
            tables[at,] = logit(rate) - logit(mean)
        predictor = Predictor(data.encoder, data.curve, (Additive(float(logit(mean)), tables),))

        held_out = data.validation
        shown = predictor.cvr(held_out.wide_codes()) * data.curve.arrived(held_out.elapsed)
        losses = log_losses(shown, held_out.converted)
        facts = {"val/log_loss": float(np.average(losses, weights=held_out.population_weight()))}
        return [Fit(trial, predictor, facts, [{"epoch": 0, **facts}]) for trial in trials]
