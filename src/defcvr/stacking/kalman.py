"""An optimiser for effects that drift: each is followed by a Kalman filter of its own."""

from collections.abc import Mapping

import torch
from torch import Tensor

from defcvr.stacking.adam import StackedAdam
from defcvr.stacking.rows import RowSums

_OWN_SHARE = 0.5
"""Of a batch's information on an effect, the share that counts. The rest is taken to be on the
other fields of the same rows. Of 0.3, 0.5, 1 and 3, it did best on the logs of the design."""


class KalmanAdam(StackedAdam):
    """A diagonal Kalman filter for some parameters, and Adam for the rest.

    A filtered weight has a variance `v`, which starts at its prior's. A gradient `g` of the summed
    negative log likelihood sets `1 / v += g^2 / 2`, and moves the weight by `-v g`. So a new value
    is learned from its first few rows, and a well-known one moves only as fast as it may drift.
    With `g^2` for the information, no clump of rows moves a weight by more than `sqrt(v / 2)`.
    """

    def __init__(self, decays: Mapping[Tensor, Tensor], lr: Tensor) -> None:
        super().__init__(decays, lr)
        self._filtered: dict[Tensor, tuple[Tensor, Tensor]] = {}

    def filter(self, parameter: Tensor, precision: Tensor, drift: Tensor) -> None:
        """The prior's precision and the standard deviation of a step's drift, which broadcast."""
        self._filtered[parameter] = 1 / precision, drift**2
        self.state[parameter] = {"variance": torch.ones_like(parameter) / precision}

    def drift(self) -> None:
        """Lets a step of time pass. No weight becomes less certain than its prior."""
        for parameter, (prior, added) in self._filtered.items():
            self.state[parameter]["variance"].add_(added).clamp_(max=prior)

    @torch.no_grad()
    def observe(self, move: bool = True) -> None:
        """Takes the filtered parameters' gradients. Without `move`, only the variances learn."""
        row_sums = RowSums()
        for parameter in self._filtered:
            gradient, variance, rows = parameter.grad, self.state[parameter]["variance"], None
            assert gradient is not None
            parameter.grad = None
            if gradient.is_sparse:
                rows, gradient = row_sums(gradient)
                variance = variance[rows]
            variance.div_(gradient.square().mul_(variance).mul_(_OWN_SHARE).add_(1))
            if rows is not None:
                self.state[parameter]["variance"][rows] = variance
            if move and rows is not None:
                parameter[rows] -= variance * gradient
            elif move:
                parameter.sub_(variance * gradient)

    def _update(self) -> None:
        self.observe()
        super()._update()
