"""The training schedule of `auto`'s fits."""

from typing import Any

import numpy as np
import torch
from pydantic import InstanceOf
from torch import Tensor

from defcvr.config.recipe import Recipe
from defcvr.data.dataset import Dataset
from defcvr.data.table import Table
from defcvr.delays import Censored
from defcvr.errors import NotApplicableError
from defcvr.estimators.additive.prior import Prior
from defcvr.estimators.auto.level import matching_offset
from defcvr.methods.base import Method
from defcvr.stacking import Batch, Setup


class Shrunk(Method):
    """Starts at the pilot's fit, shrinks each field by its own prior, and anneals the rate to 0.

    The penalties, and not an early stop, hold it back. So it ends close to the optimum, and a
    second fit on all rows needs no validation data.

    Args:
        offset: Whether to validate after matching the validation rows' mean.
    """

    def __init__(
        self, stack: Setup, recipe: Recipe, *, prior: InstanceOf[Prior], epochs: int, offset: bool
    ) -> None:
        super().__init__(stack, recipe)
        if self.backbone.linear is None:
            raise NotApplicableError("method=auto needs a backbone with backbone.biases=true.")
        self.biases = self.backbone.linear.intercept, self.backbone.linear.effects
        self.prior, self.epochs, self.offset = prior, epochs, offset

    def prepare(self, data: Dataset) -> Table:
        table, (intercept, effects) = super().prepare(data), self.biases
        intercept.data.fill_(self.prior.estimate.intercept)
        effects.weight.data[:] = self._per_trial(self.prior.estimate.vector())
        self.stack.decays[effects.weight] = self._per_trial(self.prior.precisions / self.prior.rows)
        if isinstance(self.delay, Censored) and self.delay.head is not None:
            paces = self.delay.head.effects
            relevance = self._per_trial(np.repeat(self.prior.relevance, paces.sizes))
            self.stack.decays[paces.weight] = self.stack.decays[paces.weight] / relevance[:, None]
        return table

    def on_train_start(self) -> None:
        super().on_train_start()
        assert self.stacked_adam is not None
        centres = torch.tensor(self.prior.centres.vector())[:, None].expand(-1, len(self.live))
        self.stacked_adam.centre(self.biases[1].weight, centres)

    def _per_trial(self, values: Any) -> Tensor:
        return torch.tensor(values, dtype=torch.float32)[:, None].expand(-1, len(self.stack.trials))

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        done = (self.current_epoch + batch_idx / self.trainer.num_training_batches) / self.epochs
        for group in self.trainer.optimizers[0].param_groups:
            group["lr"] = group.setdefault("initial_lr", group["lr"]) * (1 - done)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        del checkpoint["defcvr"]["recipe"]["method"]  # A resumed `auto` finds its prior again.

    def validation_logit(self, batch: Batch) -> Tensor:
        logit = super().validation_logit(batch)
        if not self.offset:
            return logit
        mean = batch.converted.float().mean().item()
        return logit + logit.new_tensor(matching_offset(logit.float().numpy(force=True), mean))
