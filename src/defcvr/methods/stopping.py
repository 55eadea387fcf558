"""Early stopping, for each trial on its own."""

import math
from dataclasses import dataclass, field

from defcvr.config.trainer import TrainerConfig

_PAPER_TOLERANCE, _PAPER_EPOCHS = 1e-5, 5


@dataclass
class Progress:
    """How one trial is doing.

    Attributes:
        steps: In an epoch.
        score: The validation score of the weights that are kept, from `best_epoch`.
        stale: The epochs that count towards stopping.
    """

    steps: int = 1
    curves: list[dict[str, float]] = field(default_factory=list)
    score: float = math.inf
    best_epoch: int = -1
    stale: int = 0
    done: bool = False
    error: str | None = None

    def judge(
        self, training: TrainerConfig, loss: float, score: float, lr: float, start: int
    ) -> float:
        """Records an epoch, and returns the learning rate for the next.

        Epochs before `start` are recorded only. If this one's weights should be kept,
        `best_epoch` becomes its number.
        """
        epoch = len(self.curves)
        if not (math.isfinite(loss) and math.isfinite(score)):
            self.done = True
            self.error = (
                f"The loss stopped being finite in epoch {epoch + 1}, at lr={lr:g}. "
                "Lower lr or raise weight_decay."
            )
            return lr
        self.curves.append({"epoch": epoch, "train/loss": loss, "val/log_loss": score, "lr": lr})
        last = epoch + 1 >= training.max_epochs
        if epoch < start and not last:
            return lr
        if training.stopping == "validation":
            patience, tolerance = training.limits(self.steps)
            self.stale = 0 if score < self.score * (1 - tolerance) else self.stale + 1
            self.done = self.stale >= patience
            lr *= 0.5 if self.stale else 1
        elif training.stopping == "paper" and epoch > start:
            before = self.curves[-2]["train/loss"]
            self.stale += before - loss < _PAPER_TOLERANCE * abs(before)
            self.done = self.stale >= _PAPER_EPOCHS
        if score < self.score or training.stopping != "validation":
            self.score, self.best_epoch = score, epoch
        self.done |= last
        return lr
