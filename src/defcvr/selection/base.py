"""The contract of a selection correction."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

import torch
from torch import Tensor, nn

from defcvr.backbones import Backbone
from defcvr.data.dataset import Dataset
from defcvr.data.table import Floats, Table
from defcvr.delays import Delay
from defcvr.errors import NotApplicableError
from defcvr.stacking import Batch, Setup

Arrived = Callable[[Table], Floats]


@dataclass
class Scored:
    """A batch under a CVR model. Each value is `(rows, trials)`, computed when first used."""

    batch: Batch
    backbone: Backbone
    delay: Delay

    @cached_property
    def logit(self) -> Tensor:
        return self.batch.shifted(self.backbone(self.batch.codes))

    @cached_property
    def loss(self) -> Tensor:
        return self.delay.loss(self.logit, self.batch)

    @cached_property
    def unobserved_logit(self) -> Tensor:
        return self.backbone(self.batch.unobserved)

    @cached_property
    def label(self) -> Tensor:
        """The label whose cross-entropy pulls on the logit as the loss does; it has no gradient.

        It is the observed label if the delay is ignored, and the chance of an eventual conversion
        under a censored likelihood. Through it, a formula that is written for known labels works
        with every delay correction.
        """
        if not self.delay.corrects:
            return self.batch.converted.to(self.logit.dtype)
        [slope] = torch.autograd.grad(self.loss.sum(), self.logit, retain_graph=True)
        return self.logit.detach().sigmoid() - slope


class Selection(nn.Module):
    """Turns the losses of observed rows into a risk per trial. This base takes their mean.

    A subclass takes a `Setup`, then its settings by keyword. If it has models of its own, `risk`
    adds their losses too, each with the other models' outputs detached.

    Attributes:
        samples_unobserved: Whether batches must carry unobserved rows.
        share: The observed share of the population; `prepare` sets it.
        takes_given: Whether it weights by the data's own propensities, where there are any.
        facts: Figures for `metrics.json`.
    """

    samples_unobserved: ClassVar[bool] = False

    def __init__(self, setup: Setup) -> None:
        super().__init__()
        self.share, self.takes_given = 1.0, False
        self.facts: dict[str, float] = {}

    def prepare(self, data: Dataset, arrived: Arrived) -> Table:
        """The training rows, with the propensities that this correction uses and no others.

        Args:
            arrived: The delay correction's `share_arrived`.
        """
        if data.unobserved is not None:
            self.share = 1 - data.unobserved.share
        if self.samples_unobserved:
            require_unobserved(data, type(self).__name__)
        return replace(data.train, propensity=None)

    def risk(self, scored: Scored) -> Tensor:
        """`(trials,)`."""
        return scored.batch.mean(scored.loss)

    def population_mean(self, batch: Batch, observed: Tensor, unobserved: Tensor) -> Tensor:
        """The mean over all rows, from values on the batch's observed and unobserved rows."""
        return self.share * batch.mean(observed) + (1 - self.share) * unobserved.mean(0)


def training_rows(data: Dataset, delay: Delay, selection: Selection) -> Table:
    """The rows that two corrections train on, with the propensities and columns that they add."""
    rows = delay.rows(data)
    chosen = data if rows is data.train else replace(data, train=rows)
    return delay.prepare(selection.prepare(chosen, delay.share_arrived))


def require_unobserved(data: Dataset, who: str) -> None:
    if data.unobserved is None or not data.unobserved.share:
        raise NotApplicableError(
            f"{who} needs the rows that were not observed, and this data has none. Give a log of "
            "displays with dataset.clicked, or use selection=ips with dataset.propensity."
        )
