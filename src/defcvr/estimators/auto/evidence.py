"""Which rows `auto`'s pilot and trees learn from, and what each of them is worth."""

from dataclasses import dataclass, replace

import numpy as np

from defcvr.config.recipe import Recipe
from defcvr.data.dataset import Dataset
from defcvr.data.table import Floats, Table
from defcvr.data.weights import evidence_weights
from defcvr.delays import Censored, Delay, Ignored, SharedCurve
from defcvr.estimators.additive.backfitting import Arrived, Prior, find_prior
from defcvr.estimators.auto.correction import Correction
from defcvr.estimators.auto.later import Later
from defcvr.estimators.base import untrained_delay
from defcvr.estimators.boosted.growing import Rows
from defcvr.selection import Selection
from defcvr.serving.predictor import Predictor
from defcvr.system.progress import progress

_OLDEST_WEIGHT = 0.03
"""No click weighs less, since only the old ones show the long delays."""


@dataclass(frozen=True)
class Evidence:
    """The recipe's corrections, as rows and weights.

    Where a method takes a `model`, that says how much of each row's conversion has arrived. One
    curve for all would take a field that slows conversions for one that lowers their rate.

    Attributes:
        weight_decay: The user's own, which takes the place of the pilot's priors.
    """

    recipe: Recipe
    correction: Correction
    weight_decay: float | None

    @property
    def suits_trees(self) -> bool:
        """Whether `rows` holds all that the user has asked for."""
        delay, selection = self.recipe.delay.resolve(Delay), self.recipe.selection
        weighted = self.correction.floor is not None or selection.resolve(Selection) is Selection
        likelihood = issubclass(delay, Censored | SharedCurve | Ignored)
        return weighted and likelihood and self.weight_decay is None

    def rows(self, data: Dataset, model: Predictor | None = None) -> Rows:
        table, arrived = self._training(data, model)
        return Rows(table, arrived(table), evidence_weights(table))

    def later(self, replay: Dataset, model: Predictor | None = None) -> Later:
        table = self._floored(replay.validation)
        return Later(table, _arrived(replay, model)(table), evidence_weights(table))

    def prior(self, data: Dataset, pairs: bool, model: Predictor | None = None) -> Prior:
        table, arrived = self._training(data, model)
        with progress("Setting the priors"):
            prior = find_prior(table, data.encoder, arrived, not data.unbiased_validation, pairs)
        if self.weight_decay is None:
            return prior
        return replace(
            prior,
            centres=prior.centres.scaled(0),
            spreads=[max(self.weight_decay * prior.rows, 1e-12) ** -0.5] * len(prior.spreads),
            design_effects=np.ones_like(prior.design_effects),
        )

    def _training(self, data: Dataset, model: Predictor | None) -> tuple[Table, Arrived]:
        delay = untrained_delay(self.recipe, data)
        arrived = _arrived(data, model) if delay.corrects else delay.share_arrived
        return self._floored(delay.rows(data)), arrived

    def _floored(self, table: Table) -> Table:
        return replace(table, propensity=self.correction.propensity(table.propensity))


def _arrived(data: Dataset, model: Predictor | None) -> Arrived:
    def arrived(table: Table) -> Floats:
        if model is None:
            return data.curve.arrived(table.elapsed)
        return table.apply(model.arrived, table.elapsed).clip(1e-9, 1)

    return arrived


def recent(data: Dataset, half_life: float | None) -> Dataset:
    """The data with each training click's weight halved for every `half_life` days of its age."""
    if half_life is None:
        return data
    table = data.train
    weight = np.maximum(0.5 ** (table.elapsed / np.float32(half_life)), _OLDEST_WEIGHT)
    weight *= weight.sum() / (weight @ weight)  # So they add up to their effective sample size.
    return replace(data, train=table.with_columns(recency=weight))
