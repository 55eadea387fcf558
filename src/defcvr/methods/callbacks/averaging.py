"""Validating the mean of an epoch's weights."""

from typing import Any

from pytorch_lightning import Trainer
from torch import Tensor, nn

from defcvr.methods.base import Method
from defcvr.methods.step_callback import StepCallback

_SNAPSHOTS = 16
"""Per epoch. More would not steady the mean further, and each is a pass over all the weights."""


class EpochAveraging(StepCallback):
    """During validation, the served parameters are their mean over the epoch's last two thirds.

    One step's weights jitter, and the mean prediction with them. Their mean does not. Training
    goes on from the last step's weights. Callbacks before this one see the mean to the end.
    """

    def on_train_start(self, trainer: Trainer, method: Method) -> None:  # type: ignore[override]
        steps = method.steps_per_epoch
        self._steps = range(steps - 1, steps // 3 - 1, -max(steps // _SNAPSHOTS, 1))
        served = (values for state in method.served_weights().values() for values in state.values())
        self._parameters = [values for values in served if isinstance(values, nn.Parameter)]

    def on_train_epoch_start(self, *_: Any) -> None:
        self._sums: dict[Tensor, Tensor] = {}
        self._count = 0

    def on_step_end(self, step: int) -> None:
        if step in self._steps:
            for parameter, total in self._sums.items():
                total.add_(parameter.data)
            self._sums = self._sums or {p: p.data.clone() for p in self._parameters}
            self._count += 1

    def on_validation_start(self, trainer: Trainer, method: Any) -> None:
        self._latest: dict[Tensor, Tensor] = {}
        if not trainer.sanity_checking:
            for parameter, total in self._sums.items():
                self._latest[parameter], parameter.data = parameter.data, total.div_(self._count)

    def on_validation_end(self, *_: Any) -> None:
        for parameter, values in self._latest.items():
            parameter.data = values
        self.on_train_epoch_start()
