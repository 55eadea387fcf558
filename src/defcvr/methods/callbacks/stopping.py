"""Early stopping for each trial, and what follows its verdicts: the rate and the best weights."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from pytorch_lightning import Callback, Trainer

from defcvr.config.trainer import TrainerConfig
from defcvr.methods.base import Method, Weights

_PAPER_TOLERANCE, _PAPER_EPOCHS = 1e-5, 5
"""Hu & Zhou stop after this many epochs that cut the training loss by less than this share."""


@dataclass
class TrialHistory:
    """How one trial is doing.

    Attributes:
        curves: A row for each validation.
        score, best_epoch: The validation score and the epoch of the weights to keep.
        is_best: Whether those are the latest weights.
        judged: Whether the warm-up is over. Until then, the latest weights count as the best.
        stale: The validations that count towards stopping.
    """

    curves: list[dict[str, float]] = field(default_factory=list)
    score: float = math.inf
    best_epoch: int = -1
    is_best: bool = False
    judged: bool = False
    stale: int = 0
    done: bool = False
    error: str | None = None

    def record(
        self, row: dict[str, float], config: TrainerConfig, steps: float, judge: bool
    ) -> None:
        """Adds a row of `epoch`, `train/loss`, `val/log_loss` and `lr`; an epoch has `steps`."""
        loss, score = row["train/loss"], row["val/log_loss"]
        if not (math.isfinite(loss) and math.isfinite(score)):
            self.done, self.is_best = True, False
            self.error = (
                f"The loss stopped being finite in epoch {row['epoch'] + 1}, at lr={row['lr']:g}. "
                "Lower lr or raise weight_decay."
            )
            return
        self.is_best = True
        if self.judged and config.stopping == "validation":
            patience, tolerance = config.limits(steps)
            self.stale = 0 if score < self.score * (1 - tolerance) else self.stale + 1
            self.done, self.is_best = self.stale >= patience, score < self.score
        elif self.judged and config.stopping == "paper":
            before = self.curves[-1]["train/loss"]
            self.stale += before - loss < _PAPER_TOLERANCE * abs(before)
            self.done = self.stale >= _PAPER_EPOCHS
        if self.is_best:
            self.score, self.best_epoch = score, int(row["epoch"])
        self.curves.append(row)
        self.judged = judge


class TrialStopping(Callback):
    """Judges each trial after each validation, and drops it from the stack once it is done.

    Attributes:
        latest: The position on the trial axis of each trial that the last validation recorded.
    """

    def __init__(self, config: TrainerConfig, trials: int) -> None:
        self.config = config
        self.histories = [TrialHistory() for _ in range(trials)]
        self.latest: dict[int, int] = {}

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if trainer.global_step == trainer.max_steps:
            trainer.should_stop = True  # Otherwise Lightning would end without validating.

    def on_validation_end(self, trainer: Trainer, method: Method) -> None:  # type: ignore[override]
        self.latest = {}
        if trainer.sanity_checking:
            return
        epoch = trainer.current_epoch
        least = max(method.warm_up + 1, method.datamodule.epochs_per_pass, trainer.min_epochs or 0)
        for place, trial in enumerate(method.live):
            if not (history := self.histories[trial]).done:
                row = {
                    "epoch": epoch,
                    "train/loss": method.train_losses[place],
                    "val/log_loss": method.validation_scores[place],
                    "lr": method.learning_rates[place],
                }
                history.record(row, self.config, method.steps_per_epoch, epoch + 1 >= least)
                self.latest[trial] = place
        trainer.should_stop |= all(history.done for history in self.histories)

    def on_train_epoch_end(self, trainer: Trainer, method: Method) -> None:  # type: ignore[override]
        going = [place for place, trial in enumerate(method.live) if not self.histories[trial].done]
        # DDP fixes the parameters' shapes, so there a stopped trial rides along unheeded.
        if 0 < len(going) < len(method.live) and trainer.world_size == 1 and method.stacked_adam:
            method.keep_trials(going)

    def state_dict(self) -> dict[str, Any]:
        return {"histories": [asdict(history) for history in self.histories]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.histories = [TrialHistory(**stored) for stored in state_dict["histories"]]


class HalveOnPlateau(Callback):
    """Halves a trial's learning rate after each validation that counts towards stopping it."""

    def __init__(self, stopping: TrialStopping) -> None:
        self.stopping = stopping

    def on_validation_end(self, trainer: Trainer, method: Method) -> None:  # type: ignore[override]
        histories = self.stopping.histories
        stale = [place for trial, place in self.stopping.latest.items() if histories[trial].stale]
        if stale and method.stacked_adam:
            factors = torch.ones(len(method.live))
            factors[stale] = 0.5
            method.stacked_adam.scale_rates(factors)


class BestWeights(Callback):
    """Keeps each trial's served weights from its best validation, along a whole trial axis."""

    def __init__(self, stopping: TrialStopping) -> None:
        self.stopping = stopping
        self.weights: Weights = {}

    def on_validation_end(self, trainer: Trainer, method: Method) -> None:  # type: ignore[override]
        latest, histories = self.stopping.latest, self.stopping.histories
        if not (trials := [trial for trial in latest if histories[trial].is_best]):
            return
        places = [latest[trial] for trial in trials]
        for part, state in method.served_weights().items():
            kept = self.weights.setdefault(part, {})
            for name, values in state.items():
                if name not in kept or len(trials) == len(histories):
                    kept[name] = values.detach().to("cpu", copy=True)
                else:
                    kept[name][..., trials] = values.detach()[..., places].cpu()

    def state_dict(self) -> dict[str, Any]:
        return {"weights": self.weights}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.weights = state_dict["weights"]
