"""A delay that is the sum of two exponential waits: a gamma distribution of shape 2."""

from torch import Tensor

from defcvr.delays import Censored
from defcvr.stacking import Setup


class TwoWaits(Censored):
    """`S(t) = (1 + rate t) exp(-rate t)`; the one output is the log rate."""

    def __init__(self, setup: Setup, *, features: bool) -> None:
        super().__init__(setup, outputs=1, features=features)

    def log_survival(self, outputs: Tensor, time: Tensor) -> Tensor:
        scaled = outputs[:, 0].exp() * time
        return scaled.log1p() - scaled

    def log_density(self, outputs: Tensor, time: Tensor) -> Tensor:
        log_rate = outputs[:, 0]
        return 2 * log_rate + time.log() - log_rate.exp() * time
