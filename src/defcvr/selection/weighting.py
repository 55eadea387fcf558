"""Inverse propensity weighting."""

from dataclasses import replace

import numpy as np
from torch import Tensor

from defcvr.config.settings import NonNegative, Proportion
from defcvr.data.dataset import Dataset
from defcvr.data.table import Table
from defcvr.data.weights import describe_weights
from defcvr.selection.base import Arrived, Scored, Selection
from defcvr.selection.propensities import PropensityKind, estimate
from defcvr.stacking import Setup


class IPS(Selection):
    """`sum(loss / propensity) / population`.

    Args:
        floor: No propensity may be below this share of the observed share, so no row weighs more
            than `1 / floor` average rows.
        power: Of the item counts, for popularity propensities.
    """

    def __init__(
        self, setup: Setup, *, propensity: PropensityKind, floor: Proportion, power: NonNegative
    ) -> None:
        super().__init__(setup)
        self.estimator, self.floor, self.power = propensity, floor, power
        self.takes_given = propensity in ("auto", "given")

    def prepare(self, data: Dataset, arrived: Arrived) -> Table:
        table = super().prepare(data, arrived)
        raw = estimate(self.estimator, data, arrived, self.power)
        if data.unobserved is None:  # The population's size is estimated too.
            self.share = float(1 / np.average(1 / raw, weights=table.weight))
        propensity = np.maximum(raw, self.floor * self.share).astype(np.float32)
        self.facts |= describe_weights("ips_weight", self.share / propensity)
        self.facts["train/floored_propensities"] = int((raw < self.floor * self.share).sum())
        return replace(table, propensity=propensity)

    def risk(self, scored: Scored) -> Tensor:
        batch = scored.batch
        assert batch.propensity is not None
        return batch.mean(scored.loss * (self.share / batch.propensity))


def self_normalised(scored: Scored, propensity: Tensor) -> Tensor:
    """`sum(loss / propensity) / sum(1 / propensity)`, within the batch."""
    return scored.batch.mean(scored.loss / propensity) / scored.batch.mean(1 / propensity)


class SNIPS(IPS):
    """Self-normalised IPS: consistent though not unbiased, and less variable."""

    def risk(self, scored: Scored) -> Tensor:
        assert scored.batch.propensity is not None
        return self_normalised(scored, scored.batch.propensity)
