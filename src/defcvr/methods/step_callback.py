"""Callbacks that follow each gradient step, whoever takes it."""

from abc import ABC, abstractmethod
from typing import Any

from pytorch_lightning import Callback, Trainer

from defcvr.stacking import Batch


class StepCallback(Callback, ABC):
    """Hears of each step from Lightning or, under `take_whole_epochs`, from the method."""

    @abstractmethod
    def on_step_end(self, step: int) -> None:
        """Steps count from 0 in each epoch."""

    def on_train_batch_end(
        self, trainer: Trainer, method: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if isinstance(batch, Batch):
            self.on_step_end(batch_idx)
