"""The LightningModule that joins a backbone, a delay correction and a selection correction."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from pytorch_lightning import LightningModule
from torch import Tensor

from defcvr.backbones import Backbone
from defcvr.config.recipe import Recipe
from defcvr.config.trainer import TrainerConfig
from defcvr.config.trial import Trial
from defcvr.data.dataset import Dataset
from defcvr.data.table import Table
from defcvr.delays import Delay, cross_entropy
from defcvr.delays.censored import censored_loss
from defcvr.methods.result import Fit
from defcvr.selection import Scored, Selection
from defcvr.stacking import Batch, Setup, StackedAdam

Run = Callable[[Recipe, Dataset, Sequence[Trial], TrainerConfig], list[Fit]]


class Method(LightningModule):
    """Minimises `selection.risk(delay.loss(backbone(codes)))` for every trial at once.

    Subclass it for another training schedule; a new formula is a new part.

    Attributes:
        warm_up: Epochs before early stopping starts to look.
    """

    def __init__(self, stack: Setup, recipe: Recipe) -> None:
        super().__init__()
        self.stack = stack
        self.backbone = recipe.backbone.build(Backbone, stack)
        self.delay = recipe.delay.build(Delay, stack)
        self.selection = recipe.selection.build(Selection, stack)
        self.warm_up = 0

    def __setattr__(self, name: str, value: Any) -> None:
        # Lightning sets this around every hook, and a Module's checks make that a tenth of a step.
        if name == "_current_fx_name":
            vars(self)[name] = value
        else:
            super().__setattr__(name, value)

    @classmethod
    def plan(
        cls,
        recipe: Recipe,
        data: Dataset,
        trials: Sequence[Trial],
        training: TrainerConfig,
        run: Run,
    ) -> list[Fit]:
        """One result per trial. A method that takes several fits calls `run` for each."""
        return run(recipe, data, trials, training)

    @property
    def samples_unobserved(self) -> bool:
        return self.selection.samples_unobserved

    def prepare(self, data: Dataset) -> Table:
        """The rows to train on, with what the parts add to them."""
        rows = self.delay.rows(data)
        if self.backbone.linear is None:
            # Bare factors start at a saddle, and validate worse for some 150 steps on leaving it.
            self.warm_up += math.ceil(2000 / math.sqrt(len(rows)))
        chosen = data if rows is data.train else replace(data, train=rows)
        table = self.delay.prepare(self.selection.prepare(chosen, self.delay.share_arrived))
        seen = float(np.average(table.converted, weights=table.population_weight()))
        self.backbone.start_at(data.curve.rate(table) if self.delay.corrects else seen)
        if table.weight is None:
            return table
        return replace(table, weight=table.weight / table.weight.mean(dtype=np.float64).item())

    def risk(self, batch: Batch, epoch: int) -> Tensor:
        """`(trials,)`."""
        return self.selection.risk(Scored(batch, self.backbone, self.delay))

    def training_step(self, step: tuple[Batch, int], index: int) -> dict[str, Any]:
        risk = self.risk(*step)
        # No parameter is shared between trials, so the sum gives each its own gradient.
        return {"loss": risk.sum(), "risk": risk.detach()}

    def validation_logit(self, batch: Batch) -> Tensor:
        return batch.shifted(self.backbone(batch.codes))

    def validation_loss(self, batch: Batch) -> Tensor:
        """The log loss of the label as observed, whose chance is `cvr * F(elapsed)`.

        That is a proper score for the CVR on immature rows too. `F` is the delay correction's
        own, or else the data's delay curve.
        """
        logit = self.validation_logit(batch)
        if batch.elapsed.min() >= self.delay.clock.maturity:
            return cross_entropy(logit, batch.converted)
        arrived = self.delay.arrived(batch.codes, batch.elapsed)
        arrived = batch.columns["arrived"] if arrived is None else arrived
        evidence = torch.where(batch.converted, arrived.clamp(min=1e-9), 1 - arrived)
        return censored_loss(logit, evidence.log(), batch.converted)

    def configure_optimizers(self) -> StackedAdam:
        return StackedAdam(self.stack.decays, self.stack.per_trial("lr"))

    def transfer_batch_to_device(self, batch: Any, device: torch.device, index: int) -> Any:
        # The stock transfer deep-copies a dataclass even when there is nowhere to move it.
        return (
            batch
            if device.type == "cpu"
            else super().transfer_batch_to_device(batch, device, index)
        )
