"""The contract of a delay correction."""

from typing import ClassVar

import numpy as np
from torch import Tensor, nn
from torch.nn.functional import softplus

from defcvr.data.dataset import Dataset
from defcvr.data.table import Floats, Table
from defcvr.stacking import Batch, Setup


def cross_entropy(logit: Tensor, label: Tensor) -> Tensor:
    """`-label log p - (1 - label) log(1 - p)` for `p = sigmoid(logit)` and any real label."""
    return softplus(logit) - label * logit


class Delay(nn.Module):
    """Turns a logit and what was observed into a loss for each row and trial.

    A subclass takes a `Setup`, then its settings by keyword. Before training, `rows` is called,
    then the selection correction finds its propensities, and then `prepare` is called.

    Attributes:
        corrects: Whether the loss allows for conversions that are still to come.
        facts: Figures for `metrics.json`.
    """

    corrects: ClassVar[bool] = True

    def __init__(self, setup: Setup) -> None:
        super().__init__()
        self.encoder, self.curve, self.clock = setup.encoder, setup.curve, setup.curve.clock
        self.facts: dict[str, float] = {}

    def rows(self, data: Dataset) -> Table:
        """The rows to train on."""
        return data.train

    def share_arrived(self, table: Table) -> Floats:
        """How much of a row's conversion the loss takes to have come, without regard to fields."""
        return self.curve.arrived(table.elapsed) if self.corrects else np.ones(len(table))

    def prepare(self, table: Table) -> Table:
        """The same rows, with any columns that the loss needs."""
        return table

    def loss(self, logit: Tensor, batch: Batch) -> Tensor:
        """`(rows, trials)`, whose expectation is least where `sigmoid(logit)` is the true CVR."""
        return cross_entropy(logit, batch.converted)

    def arrived(self, codes: Tensor, elapsed: Tensor) -> Tensor | None:
        """The chance that a conversion has come by `elapsed`, if the correction models it."""
        return None
