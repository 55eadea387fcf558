"""The callback that validates, stops and checkpoints a stack of trials."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.utilities import move_data_to_device
from torch import Tensor

from defcvr.config.trainer import TrainerConfig
from defcvr.errors import DefcvrError
from defcvr.methods.base import Method
from defcvr.methods.datamodule import CVRDataModule
from defcvr.methods.stopping import Progress
from defcvr.stacking import StackedAdam, rows_at_once
from defcvr.system.files import atomic

_SNAPSHOTS = 16


class Monitor(Callback):
    """After each epoch, judges every trial, keeps its best weights, and drops it once it stops.

    Attributes:
        best: The kept weights of `served`, the parameters that a model stores.
        live: Which trial each position of the trial axis holds.
    """

    def __init__(
        self,
        method: Method,
        served: dict[str, Tensor],
        data: CVRDataModule,
        training: TrainerConfig,
        checkpoint: Path | None,
        advance: Callable[..., None],
    ) -> None:
        self.method, self.served, self.data, self.training = method, served, data, training
        self.checkpoint, self.advance = checkpoint, advance
        self.trials = [Progress(data.steps) for _ in method.stack.trials]
        self.live = list(range(len(self.trials)))
        self.best = {name: torch.empty_like(values) for name, values in served.items()}
        self._risks: list[Tensor] = []
        # One step's weights jitter, and the mean prediction with them. Their mean does not.
        later = range(data.steps - 1, data.steps // 3 - 1, -max(data.steps // _SNAPSHOTS, 1))
        self._snapshot_steps = later if training.stopping == "validation" else range(0)
        self._sums: dict[str, Tensor] = {}
        self._saved = time.monotonic()

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        [optimiser] = trainer.optimizers
        assert isinstance(optimiser, StackedAdam)
        self.optimiser = optimiser
        for name, parameter in module.named_parameters():
            if parameter.requires_grad and parameter not in optimiser.state:
                raise DefcvrError(
                    f"The parameter '{name}' has no trial axis, and would not be trained. Make it "
                    "with setup.parameter or a layer of defcvr.stacking."
                )
        batches = self.data.validation_batches(rows_at_once(module))
        self._validation = move_data_to_device(batches, module.device)
        if self.checkpoint and self.checkpoint.exists():
            self._resume(self.checkpoint)

    def on_train_batch_end(
        self, trainer: Trainer, module: LightningModule, outputs: Any, batch: Any, index: int
    ) -> None:
        self._risks.append(outputs["risk"])
        if index in self._snapshot_steps:
            for name, values in self.served.items():
                self._sums[name] = values.detach() + self._sums.get(name, 0)
        self.advance()

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        with torch.no_grad(), self._averaged():
            scores = torch.zeros(len(self.live), device=module.device, dtype=torch.float64)
            for batch in self._validation:
                scores += (self.method.validation_loss(batch) * batch.weight).sum(0)
            figures = torch.stack([torch.stack(self._risks).mean(0), scores])
            # Every process must come to the same decisions.
            losses, scores = trainer.strategy.reduce(figures, reduce_op="mean")
            self._judge(losses.tolist(), scores.tolist())
        self._risks.clear()
        self.data.epoch += 1
        going = [place for place, trial in enumerate(self.live) if not self.trials[trial].done]
        if not going:
            trainer.should_stop = True
            return
        # DDP fixes the parameters' shapes, so there a stopped trial rides along unheeded.
        if len(going) < len(self.live) and not self.training.distributed:
            self._keep(going)
        best = min(trial.score for trial in self.trials)
        self.advance(-self.data.steps, f"Epoch {self.data.epoch + 1}, validation {best:.4f}")
        due = time.monotonic() - self._saved >= self.training.checkpoint_seconds
        if self.checkpoint and due and trainer.is_global_zero:
            self._save(self.checkpoint)

    @contextmanager
    def _averaged(self) -> Iterator[None]:
        """While the block runs, the weights are the mean of the epoch's snapshots."""
        latest = {name: self.served[name].data for name in self._sums}
        for name in latest:
            self.served[name].data = self._sums.pop(name).div_(len(self._snapshot_steps))
        yield
        for name, values in latest.items():
            self.served[name].data = values

    def _judge(self, losses: list[float], scores: list[float]) -> None:
        start = max(self.method.warm_up, self.data.parts - 1)
        rates, improved = self.optimiser.lr.tolist(), []
        for place, number in enumerate(self.live):
            if not (trial := self.trials[number]).done:
                rates[place] = trial.judge(
                    self.training, losses[place], scores[place], rates[place], start
                )
                if trial.best_epoch == self.data.epoch:
                    improved.append(place)
        self.optimiser.lr.copy_(torch.tensor(rates))
        numbers = [self.live[place] for place in improved]
        for name, values in self.served.items():
            self.best[name][..., numbers] = values.detach()[..., improved].cpu()

    def _keep(self, places: list[int]) -> None:
        self.optimiser.keep(torch.tensor(places, device=self.optimiser.lr.device))
        self.live = [self.live[place] for place in places]

    def _save(self, path: Path) -> None:
        state = {
            "epoch": self.data.epoch,
            "live": self.live,
            "trials": [vars(trial) for trial in self.trials],
            "best": self.best,
            "weights": self.method.state_dict(),
            "optimiser": self.optimiser.state_dict(),
        }
        with atomic(path) as scratch, scratch.open("wb") as file:
            try:
                torch.save(state, file)
            except RuntimeError as error:  # Closing the archive fails too, and hides a full disk.
                raise error.__context__ or error from None
        self._saved = time.monotonic()

    def _resume(self, path: Path) -> None:
        try:
            state = torch.load(path, map_location="cpu", weights_only=True)
        except Exception:  # The unpickler raises whatever the damage leads it to.
            return  # Starting again gives the same result, only later.
        if len(state["live"]) < len(self.live):
            self._keep(state["live"])
        self.method.load_state_dict(state["weights"])
        state["optimiser"]["param_groups"][0]["rates"] = self.optimiser.lr.copy_(
            state["optimiser"]["param_groups"][0]["rates"]
        )
        self.optimiser.load_state_dict(state["optimiser"])
        self.trials = [Progress(**trial) for trial in state["trials"]]
        self.best, self.data.epoch = state["best"], state["epoch"]
