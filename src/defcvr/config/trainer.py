"""The `trainer` group."""

import math
from dataclasses import dataclass
from typing import Annotated, ClassVar

from defcvr.config.settings import Count, NonNegative, Settings, one_of

MANY_STEPS = 16


@dataclass
class TrainerConfig(Settings):
    """The `trainer` group.

    Attributes:
        batch_size: By default it grows with the square root of the number of rows.
        stopping: `validation` halves a trial's learning rate after each epoch that does not
            improve its validation score by `tolerance` (relative), stops after `patience` such
            epochs in a row, and keeps the best weights. `paper` stops after five epochs that cut
            the training loss by less than 1e-5 (relative). `none` runs to `max_epochs`.
        patience: By default 2, and `tolerance` 5e-4; or 3 and 1e-4 if an epoch has few steps.
        epoch_rows: A longer pass over the data counts as several epochs.
        checkpoint_seconds: The least time between checkpoints.
    """

    prefix: ClassVar[str] = "trainer."
    batch_size: Count | None = None
    max_epochs: Count = 200
    stopping: Annotated[str, one_of("validation", "paper", "none")] = "validation"
    patience: Count | None = None
    tolerance: NonNegative | None = None
    epoch_rows: Count = 2_000_000
    checkpoint_seconds: NonNegative = 20.0
    accelerator: Annotated[str, one_of("cpu", "gpu")] = "cpu"
    devices: Count = 1
    num_nodes: Count = 1

    @property
    def distributed(self) -> bool:
        return self.devices * self.num_nodes > 1

    def limits(self, steps: int) -> tuple[int, float]:
        """The patience and the tolerance, for epochs of this many steps."""
        patience, tolerance = (3, 1e-4) if steps < MANY_STEPS else (2, 5e-4)
        return self.patience or patience, tolerance if self.tolerance is None else self.tolerance

    def batch_size_for(self, rows: int) -> int:
        return self.batch_size or max(min(round(14 * math.sqrt(rows)), rows // 6, 16_384), 1)
