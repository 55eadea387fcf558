"""The `trainer` group."""

import inspect
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Annotated, Any, ClassVar

from defcvr.config.settings import Count, NonNegative, Settings, one_of
from defcvr.errors import DefcvrError, suggest

MANY_STEPS = 16
"""An epoch of fewer steps moves the weights little, and so is judged more patiently."""


@dataclass
class TrainerConfig(Settings):
    """How long and where a method trains.

    Attributes:
        batch_size: By default it grows with the square root of the number of rows.
        stopping: `validation` halves a trial's learning rate after each epoch that does not
            improve its validation score by `tolerance` (relative), stops after `patience` such
            epochs in a row, and keeps the best weights. `paper` stops after five epochs that cut
            the training loss by less than 1e-5 (relative). `none` runs to `max_epochs`.
        patience: By default 2, and `tolerance` 5e-4; or 3 and 1e-4 if an epoch has few steps.
        epoch_rows: A longer pass over the data counts as several epochs.
        checkpoint_seconds: The least time between checkpoints.
        lightning: Any other arguments of Lightning's `Trainer`. `of` gathers them here.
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
    lightning: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> "TrainerConfig":
        own = {setting.name for setting in fields(cls)}
        others = {name: value for name, value in values.items() if name not in own}
        others |= values.get("lightning", {})
        for name in others:
            _require_trainer_argument(name, own)
        settings = {name: values[name] for name in own & values.keys()}
        settings["lightning"] = others
        return cls(**settings)

    @property
    def processes(self) -> int:
        return self.devices * self.num_nodes

    @property
    def distributed(self) -> bool:
        return self.processes > 1

    def limits(self, steps: float) -> tuple[int, float]:
        """The patience and the tolerance, for epochs of this many steps."""
        patience, tolerance = (3, 1e-4) if steps < MANY_STEPS else (2, 5e-4)
        return self.patience or patience, tolerance if self.tolerance is None else self.tolerance


def usual_batch_size(rows: int) -> int:
    """Larger batches are cheaper per row, but an epoch needs some six steps to get anywhere."""
    return max(min(round(14 * math.sqrt(rows)), rows // 6, 16_384), 1)


def _require_trainer_argument(name: str, own: set[str]) -> None:
    from pytorch_lightning import Trainer  # It takes seconds, so only those who use it wait.

    if name in ("callbacks", "logger"):
        raise DefcvrError(f"There is no setting 'trainer.{name}'. Use the group {name}= instead.")
    if name not in (known := inspect.signature(Trainer).parameters):
        raise DefcvrError(f"There is no setting 'trainer.{name}'. {suggest(name, {*own, *known})}")
