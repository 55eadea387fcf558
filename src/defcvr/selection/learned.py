"""Corrections that learn the propensities together with the CVR model."""

import math

from torch import Tensor
from torch.nn.functional import softplus

from defcvr.config.settings import NonNegative, Proportion
from defcvr.data.dataset import Dataset
from defcvr.data.table import Table
from defcvr.selection.base import Arrived, Scored, Selection
from defcvr.selection.doubly_robust import Imputed, doubly_robust, imputation_model
from defcvr.selection.weighting import self_normalised
from defcvr.stacking import Batch, Linear, Setup


class LearnedPropensity(Selection):
    """Holds a logistic model of being observed. Selection may depend on the fields only."""

    samples_unobserved = True

    def __init__(self, setup: Setup, *, floor: Proportion) -> None:
        super().__init__(setup)
        self.floor = floor
        self.exposure = Linear(setup.penalised_by("imputation_weight_decay"))

    def prepare(self, data: Dataset, arrived: Arrived) -> Table:
        table = super().prepare(data, arrived)
        # Just off the optimum, where the gradient would be rounding noise for Adam to amplify.
        self.exposure.intercept.data.fill_(math.log(self.share / (1 - self.share)) - 0.05)
        return table

    def propensity(self, logit: Tensor) -> Tensor:
        return logit.sigmoid().clamp(min=self.floor * self.share)

    def exposure_loss(self, batch: Batch, observed: Tensor, unobserved: Tensor) -> Tensor:
        """The cross-entropy of being observed, per observed row like the other losses."""
        return self.population_mean(batch, softplus(-observed), softplus(unobserved)) / self.share


class StableDR(LearnedPropensity):
    """Li, Zheng & Wu (2023): SNIPS, with propensities that balance the imputed losses.

    Args:
        balance: The weight of the squared imbalance in the propensities' loss.
    """

    def __init__(self, setup: Setup, *, floor: Proportion, balance: NonNegative) -> None:
        super().__init__(setup, floor=floor)
        self.balance = balance
        self.imputation = imputation_model(setup)

    def risk(self, scored: Scored) -> Tensor:
        batch, imputed = scored.batch, Imputed(scored, self.imputation)
        logit = self.exposure(batch.codes)
        propensity = self.propensity(logit)
        fixed = propensity.detach()
        observed, unobserved = (losses.detach() for losses in imputed.losses)
        centred = observed - self.population_mean(batch, observed, unobserved)
        imbalance = self.share * batch.mean(centred / propensity)
        return (
            self_normalised(scored, fixed)
            + self.share * batch.mean(imputed.error.square() / fixed)
            + self.exposure_loss(batch, logit, self.exposure(batch.unobserved))
            + self.balance * imbalance.square()
        )


def targeting_step(batch: Batch, propensity: Tensor, error: Tensor) -> Tensor:
    """The multiple of `h = 1 / propensity - 1` that leaves `error` uncorrelated with `h`."""
    odds = 1 / propensity - 1
    return batch.mean(odds * error) / batch.mean(odds.square())


class TDRCL(LearnedPropensity):
    """Targeted DR with collaborative learning (Li, Lyu, Zheng & Wu 2023).

    The imputed loss gains a multiple of `1 / propensity - 1`. It is solved for on each batch, in
    place of a table of offsets for all pairs.
    """

    def __init__(self, setup: Setup, *, floor: Proportion) -> None:
        super().__init__(setup, floor=floor)
        self.imputation = imputation_model(setup)

    def risk(self, scored: Scored) -> Tensor:
        batch, imputed = scored.batch, Imputed(scored, self.imputation)
        logits = self.exposure(batch.codes), self.exposure(batch.unobserved)
        propensity, elsewhere = (self.propensity(logit.detach()) for logit in logits)
        step = targeting_step(batch, propensity, imputed.error.detach())
        offset, offset_elsewhere = (step * (1 / p - 1) for p in (propensity, elsewhere))
        observed, unobserved = imputed.losses
        return (
            doubly_robust(
                self, scored, propensity, observed + offset, unobserved + offset_elsewhere
            )
            + self.share * batch.mean((imputed.error - offset).square() / propensity)
            + self.exposure_loss(batch, *logits)
        )
