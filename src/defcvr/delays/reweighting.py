"""Corrections that reweight or relabel rows, from a counterfactual deadline."""

from typing import Annotated

import numpy as np
from pydantic import Field
from torch import Tensor
from torch.nn.functional import softplus

from defcvr.config.settings import Count, Positive, one_of
from defcvr.data.earlier import EarlierCutoff
from defcvr.data.table import Table
from defcvr.data.weights import describe_weights
from defcvr.delays.base import Delay, cross_entropy
from defcvr.delays.deadline import WeightModels
from defcvr.stacking import Batch, Setup

_LEAST_ARRIVED = 0.01
"""A floor under the positives' model, which caps their weights at 100."""


class _Counterfactual(Delay):
    """`deadline` is in days; None chooses it from the data."""

    def __init__(self, setup: Setup, deadline: float | None) -> None:
        super().__init__(setup)
        self.deadline = deadline

    def replay(self, table: Table) -> EarlierCutoff:
        replay = EarlierCutoff.of(table, self.curve, self.deadline)
        self.facts["train/deadline"] = replay.deadline
        return replay


class FSIW(_Counterfactual):
    """Feedback shift importance weights (Yasui et al. 2020) on the cross-entropy.

    A converted row weighs `1 / F(elapsed)`; any other, its chance of being a true negative.
    """

    def __init__(
        self,
        setup: Setup,
        *,
        deadline: Positive | None,
        learning_rate: Positive,
        trees: Annotated[list[Count], Field(min_length=2, max_length=2)] | None,
    ) -> None:
        super().__init__(setup, deadline)
        self.models = WeightModels(self.encoder, self.curve, learning_rate, trees)

    def prepare(self, table: Table) -> Table:
        replay = self.replay(table)
        arrived = np.maximum(self.models.arrived(replay), _LEAST_ARRIVED)
        weight = self.models.truly_negative(replay) / arrived
        self.facts |= describe_weights("fsiw_weight", weight)
        return table.with_columns(fsiw_weight=weight)

    def loss(self, logit: Tensor, batch: Batch) -> Tensor:
        return batch.columns["fsiw_weight"] * cross_entropy(logit, batch.converted)


class ULC(FSIW):
    """Label correction (Wang et al. 2023): an unconverted row's label is its chance to convert."""

    def prepare(self, table: Table) -> Table:
        pending = 1 - self.models.truly_negative(self.replay(table))
        return table.with_columns(corrected_label=table.converted + pending)

    def loss(self, logit: Tensor, batch: Batch) -> Tensor:
        return cross_entropy(logit, batch.columns["corrected_label"])


class NnDF(_Counterfactual):
    """The non-negative risk of Kato & Yasui (2020).

    Conversions that the deadline would have missed stand in for those that the cut-off misses:
    each counts once more as a positive and once less as a negative. The negatives' risk may not
    fall below 0. `divisor=kept` scales them up by the share of rows older than the deadline, as
    published, which over-corrects when clicks come evenly.
    """

    def __init__(
        self,
        setup: Setup,
        *,
        deadline: Positive | None,
        divisor: Annotated[str, one_of("all", "kept")],
    ) -> None:
        super().__init__(setup, deadline)
        self.divisor = divisor

    def prepare(self, table: Table) -> Table:
        replay = self.replay(table)
        share = replay.kept.mean() if self.divisor == "kept" else 1.0
        return table.with_columns(corrected_label=table.converted + replay.missed / share)

    def loss(self, logit: Tensor, batch: Batch) -> Tensor:
        label = batch.columns["corrected_label"]
        negative = (1 - label) * softplus(logit)
        weighted = negative if batch.propensity is None else negative / batch.propensity
        return label * softplus(-logit) + negative * (batch.mean(weighted) > 0)
