"""Checkpoints from which an interrupted fit gives the result of an unbroken one."""

import time
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.plugins.io import TorchCheckpointIO

from defcvr.system.files import atomic


class ResumePoints(Callback):
    """Saves a checkpoint at the end of an epoch, at most every so many seconds."""

    def __init__(self, path: Path, seconds: float) -> None:
        self.path, self.seconds, self._saved = path, seconds, time.monotonic()

    def latest(self) -> Path | None:
        """The checkpoint, unless it is missing or damaged. A new start only takes longer."""
        try:
            torch.load(self.path, map_location="cpu", weights_only=True, mmap=True)
        except Exception:  # The unpickler raises whatever the damage leads it to.
            return None
        return self.path

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        due = trainer.strategy.broadcast(time.monotonic() - self._saved >= self.seconds)
        if due and not trainer.should_stop and trainer.current_epoch + 1 != trainer.max_epochs:
            trainer.save_checkpoint(self.path, weights_only=False)
            self._saved = time.monotonic()

    def state_dict(self) -> dict[str, Any]:
        """Dropout draws from torch's own generators, which Lightning does not save."""
        on_gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
        return {"cpu": torch.get_rng_state(), "gpus": on_gpus}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        torch.set_rng_state(state_dict["cpu"])
        torch.cuda.set_rng_state_all(state_dict["gpus"])


class AtomicCheckpointIO(TorchCheckpointIO):
    """Writes beside the target and renames. The stock one goes through memory and another disk."""

    def save_checkpoint(self, checkpoint: Any, path: Any, storage_options: Any = None) -> None:
        if "://" in str(path):
            super().save_checkpoint(checkpoint, path, storage_options)
            return
        with atomic(Path(path)) as scratch, scratch.open("wb") as file:
            try:
                torch.save(checkpoint, file)
            except RuntimeError as error:  # Closing the archive fails too, and hides a full disk.
                raise error.__context__ or error from None
