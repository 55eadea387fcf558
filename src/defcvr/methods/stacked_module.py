"""What Lightning needs of a module whose every result is one number per trial."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from pytorch_lightning import LightningModule
from torch import Tensor
from torch.optim import Optimizer

from defcvr.backbones import Backbone
from defcvr.config.recipe import Recipe
from defcvr.errors import DefcvrError
from defcvr.methods.datamodule import CVRDataModule
from defcvr.methods.step_callback import StepCallback
from defcvr.metrics.metric import CVRMetrics
from defcvr.stacking import Batch, Embedding, Setup, StackedAdam


class StackedModule(LightningModule, ABC):
    """The optimiser, the steps and the logging of a stack of trials.

    It logs `train/loss`, `val/log_loss` and `lr` once an epoch; in a stack, those of the trial
    that validates best. Logging every step would more than double a small model's time.

    Attributes:
        live: The trial that each position of the trial axis holds. Stopped ones are dropped.
        train_losses, validation_scores, learning_rates: The latest, for each live trial.
        logs_metrics: Turned off where nothing reads them, which takes a tenth off a small fit.
    """

    def __init__(self, stack: Setup, recipe: Recipe) -> None:
        super().__init__()
        self.stack, self.recipe = stack, recipe
        self.backbone = recipe.backbone.build(Backbone, stack)
        self.live = list(range(len(stack.trials)))
        self.train_losses = self.validation_scores = self.learning_rates = [math.nan] * len(
            self.live
        )
        self.logs_metrics = True
        self._risks: list[Tensor] = []

    def __setattr__(self, name: str, value: Any) -> None:
        # Lightning names the running hook in an attribute, some 50 times a step. Sparing such text
        # a Module's checks for parameters takes 8% off a small fit.
        if (value is None or type(value) is str) and name in self.__dict__:
            self.__dict__[name] = value
        else:
            super().__setattr__(name, value)

    @abstractmethod
    def risk(self, batch: Batch, epoch: int) -> Tensor:
        """`(trials,)`."""

    @abstractmethod
    def validation_loss(self, batch: Batch) -> Tensor:
        """`(rows, trials)`."""

    @property
    def datamodule(self) -> CVRDataModule:
        found = self.trainer.datamodule  # type: ignore[attr-defined]
        if not isinstance(found, CVRDataModule):
            raise DefcvrError("Give the Trainer a CVRDataModule, as datamodule=...")
        return found

    @property
    def lr(self) -> float | None:
        """The first trial's. Lightning's `Tuner` sets it, for all trials."""
        return self.stack.trials[0].lr

    @lr.setter
    def lr(self, value: float) -> None:
        self.stack.trials = [replace(trial, lr=value) for trial in self.stack.trials]

    def configure_optimizers(self) -> Any:
        optimiser = self._adam()
        if self.recipe.scheduler is None:
            return optimiser
        kind = torch.optim.lr_scheduler.LRScheduler
        scheduler = self.recipe.scheduler.build_stock(kind, optimizer=optimiser)
        return [optimiser], [{"scheduler": scheduler, "monitor": "val/log_loss"}]

    def _adam(self) -> StackedAdam:
        stack, lr = self.stack, self.stack.per_trial("lr")
        if not stack.stock_decays:
            return StackedAdam(stack.decays, lr)
        optimiser = StackedAdam(stack.stock_decays, lr[0])
        if any(parameter in stack.stock_decays for parameter in self.backbone.parameters()):
            # At a deep network's rate, the intercept and the delay model would hardly move.
            usual, _ = Backbone.usual(len(self.datamodule.table), stack.encoder.sizes)
            lr = lr.clamp(min=usual)
        if stack.decays:
            optimiser.add_parameters(stack.decays, lr)
        return optimiser

    def on_train_start(self) -> None:
        # DDP, clipping and torch's own optimisers take dense gradients only.
        dense = self.trainer.world_size > 1 or self.trainer.gradient_clip_val
        may_be_sparse = self.stacked_adam and self.dtype == torch.float32 and not dense
        for layer in self.modules():
            if isinstance(layer, Embedding):
                layer.expect_batches_of(self.datamodule.batch_rows if may_be_sparse else math.inf)

    def optimizer_zero_grad(self, epoch: int, batch_idx: int, optimizer: Optimizer) -> None:
        for group in optimizer.param_groups:  # The stock call spends more on its profiling hooks.
            for parameter in group["params"]:
                parameter.grad = None

    def keep_trials(self, places: list[int]) -> None:
        """Drops all but these positions of the trial axis."""
        assert self.stacked_adam is not None
        self.stacked_adam.keep(torch.tensor(places))
        self.live = [self.live[place] for place in places]

    @property
    def stacked_adam(self) -> StackedAdam | None:
        """The optimiser of the running fit, unless a subclass has chosen another."""
        optimiser = self.trainer.optimizers[0]
        return optimiser if isinstance(optimiser, StackedAdam) else None

    def _current_rates(self) -> list[float]:
        if self.stacked_adam:
            return self.stacked_adam.rates
        return [self.trainer.optimizers[0].param_groups[0]["lr"]] * len(self.live)

    def forward(self, codes: Tensor) -> Tensor:
        """The logits, `(rows, trials)`."""
        return self.backbone(codes)

    def take_whole_epochs(self, datamodule: CVRDataModule) -> None:
        """Has Lightning hand over each epoch as one batch, whose steps the module takes itself.

        Lightning's hooks around a step take about as long as a small model's step does. The
        weights come out the same, but only a `StepCallback` hears of the single steps, and the
        Trainer cannot count, limit, clip or distribute them.
        """
        self.automatic_optimization, datamodule.whole_epochs = False, True

    @property
    def steps_per_epoch(self) -> int:
        datamodule = self.datamodule
        return (
            datamodule.steps if datamodule.whole_epochs else int(self.trainer.num_training_batches)
        )

    def training_step(self, batch: Batch | Iterator[Batch], batch_idx: int) -> Tensor | None:
        if not self._risks:  # By the epoch's validation, a scheduler has set the next one's.
            self.learning_rates = self._current_rates()
        if isinstance(batch, Batch):
            return self._total_risk(batch, self.current_epoch)
        self._train_epoch(batch)
        return None

    def _train_epoch(self, batches: Iterator[Batch]) -> None:
        optimiser, epoch = self.stacked_adam, self.current_epoch
        assert optimiser is not None
        callbacks = self.trainer.callbacks  # type: ignore[attr-defined]
        listeners = [each for each in callbacks if isinstance(each, StepCallback)]
        tables = [each for each in self.modules() if isinstance(each, Embedding) and each.sparse]
        for table in tables:
            table.lookups = []
        for step, batch in enumerate(batches):
            self._total_risk(batch, epoch).backward()
            for table in tables:
                table.collect_gradient()
            optimiser.step_and_clear()
            for listener in listeners:
                listener.on_step_end(step)
        for table in tables:
            table.lookups = None

    def _total_risk(self, batch: Batch, epoch: int) -> Tensor:
        risk = self.risk(batch, epoch)
        self._risks.append(risk.detach())
        return risk.sum()  # No parameter is shared between trials, so each gets its own gradient.

    def on_validation_epoch_start(self) -> None:
        self._losses: list[Tensor] = []
        self._weights: list[Tensor] = []

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        assert batch.weight is not None
        self._losses.append((self.validation_loss(batch) * batch.weight).sum(0).double())
        self._weights.append(batch.weight.sum().double())

    def on_validation_epoch_end(self) -> None:
        self.validation_scores = self._agreed(sum(self._losses) / sum(self._weights))
        best = int(np.nan_to_num(self.validation_scores, nan=np.inf).argmin())
        self._log({"val/log_loss": self.validation_scores[best], **self._training_metrics(best)})

    def on_train_epoch_end(self) -> None:
        self._log(self._training_metrics(0))

    def _training_metrics(self, place: int) -> dict[str, float]:
        """Over the steps since it was last called, if there were any."""
        if not self._risks:
            return {}
        self.train_losses = self._agreed(torch.stack(self._risks).mean(0))
        self._risks.clear()
        return {"train/loss": self.train_losses[place], "lr": self.learning_rates[place]}

    def _log(self, metrics: dict[str, float]) -> None:
        if self.logs_metrics:
            for name, value in metrics.items():
                self.log(name, value, prog_bar=name != "lr", sync_dist=True)

    def _agreed(self, values: Any) -> list[float]:
        """The mean over processes, so that all of them come to the same decisions."""
        return self.trainer.strategy.reduce(values, reduce_op="mean").tolist()

    def predict_step(self, batch: dict[str, Tensor], batch_idx: int) -> Tensor:
        return self(batch["codes"])[:, 0].double().sigmoid()

    def on_test_epoch_start(self) -> None:
        test = self.datamodule.data.test
        assert test is not None
        self.test_metrics = CVRMetrics(top_k=test.top_k, sync=False)

    def test_step(self, batch: dict[str, Tensor], batch_idx: int) -> None:
        cvr = self.predict_step(batch, batch_idx)
        self.test_metrics.update(cvr, batch["label"], batch.get("weight"), batch.get("user"))

    def on_test_epoch_end(self) -> None:
        scores = self.test_metrics.compute()
        self.log_dict({f"test/{name}": value.item() for name, value in scores.items()})
