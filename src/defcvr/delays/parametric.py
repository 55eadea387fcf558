"""Distributions of the delay with a few parameters."""

import math

import torch
from torch import Tensor

from defcvr.config.settings import Count
from defcvr.delays.censored import Censored
from defcvr.stacking import Setup

_LOG_LOG_2 = math.log(math.log(2))
"""The log rate of an exponential distribution whose median is 1."""


class Exponential(Censored):
    """`S(t) = exp(-rate t)`; the output is the log rate."""

    def __init__(self, setup: Setup, *, features: bool) -> None:
        super().__init__(setup, 1, features=features)
        self.intercept.data += _LOG_LOG_2

    def log_survival(self, outputs: Tensor, time: Tensor) -> Tensor:
        return outputs.squeeze(1).exp() * -time

    def log_density(self, outputs: Tensor, time: Tensor) -> Tensor:
        return outputs.squeeze(1) + self.log_survival(outputs, time)


def _weibull(log_rate: Tensor, log_shape: Tensor, time: Tensor) -> tuple[Tensor, Tensor]:
    """The log hazard and the log survival of `S(t) = exp(-(rate t) ** shape)`."""
    log_time = time.log()
    power = log_shape.exp() * (log_rate + log_time)
    # Past exp(30), where S has long been 0, exp continues as its tangent: no overflow, and the
    # gradient still points the right way.
    capped = power.clamp(max=30)
    return log_shape - log_time + power, capped.exp() * (capped - power - 1)


class Weibull(Censored):
    """The outputs are the log rate and the log shape."""

    def __init__(self, setup: Setup, *, features: bool) -> None:
        super().__init__(setup, 2, features=features)
        self.intercept.data[0] += _LOG_LOG_2

    def log_survival(self, outputs: Tensor, time: Tensor) -> Tensor:
        return _weibull(outputs[:, 0], outputs[:, 1], time)[1]

    def log_density(self, outputs: Tensor, time: Tensor) -> Tensor:
        return torch.add(*_weibull(outputs[:, 0], outputs[:, 1], time))


class LogNormal(Censored):
    """The outputs are the mean of the log delay and the log of its standard deviation."""

    def __init__(self, setup: Setup, *, features: bool) -> None:
        super().__init__(setup, 2, features=features)

    def log_survival(self, outputs: Tensor, time: Tensor) -> Tensor:
        return torch.special.log_ndtr(-self._score(outputs, time))

    def log_density(self, outputs: Tensor, time: Tensor) -> Tensor:
        constant = time.log() + math.log(2 * math.pi) / 2
        return -self._score(outputs, time).square() / 2 - outputs[:, 1] - constant

    @staticmethod
    def _score(outputs: Tensor, time: Tensor) -> Tensor:
        return (time.log() - outputs[:, 0]) * torch.exp(-outputs[:, 1])


class WeibullMixture(Censored):
    """The outputs are each component's log rate, then its log shape, then its log odds."""

    def __init__(self, setup: Setup, *, components: Count, features: bool) -> None:
        super().__init__(setup, 3 * components, features=features)
        # Components that started alike would stay alike, so they start at spread-out quantiles.
        middles = self.curve.quantile([(k + 0.5) / components for k in range(components)])
        self.intercept.data[:components] -= torch.tensor(middles / self.unit).log()[:, None]

    def log_survival(self, outputs: Tensor, time: Tensor) -> Tensor:
        return self._components(outputs, time)[1].logsumexp(1)

    def log_density(self, outputs: Tensor, time: Tensor) -> Tensor:
        return torch.add(*self._components(outputs, time)).logsumexp(1)

    @staticmethod
    def _components(outputs: Tensor, time: Tensor) -> tuple[Tensor, Tensor]:
        log_rate, log_shape, log_odds = outputs.chunk(3, dim=1)
        log_hazard, log_survival = _weibull(log_rate, log_shape, time[:, None])
        return log_hazard, log_survival + log_odds.log_softmax(1)
