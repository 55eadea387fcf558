"""Showing how a stack's trials are doing, while they train."""

from collections.abc import Callable, Sequence
from typing import Any

from pytorch_lightning import Callback, Trainer
from pytorch_lightning.loggers import Logger

from defcvr.methods.callbacks.stopping import TrialStopping
from defcvr.methods.step_callback import StepCallback


class TrialLoggers(Callback):
    """Gives each trial's curves to a logger of its own, as a fused sweep's jobs need."""

    def __init__(self, stopping: TrialStopping, loggers: Sequence[Logger]) -> None:
        self.stopping, self.loggers = stopping, loggers

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        for trial in self.stopping.latest:
            if not (history := self.stopping.histories[trial]).error:
                self.loggers[trial].log_metrics(history.curves[-1], trainer.global_step - 1)


class EpochProgress(StepCallback):
    """Moves a bar of `defcvr.system.progress` through each epoch."""

    def __init__(self, stopping: TrialStopping, advance: Callable[..., None]) -> None:
        self.stopping, self.advance = stopping, advance

    def on_step_end(self, step: int) -> None:
        self.advance()

    def on_train_epoch_end(self, trainer: Trainer, module: Any) -> None:
        best = min(history.score for history in self.stopping.histories)
        title = f"Epoch {trainer.current_epoch + 2}, validation {best:.4f}"
        self.advance(-module.steps_per_epoch, title)
