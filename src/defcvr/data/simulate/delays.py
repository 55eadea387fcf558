"""Simulated delays for ratings, as in section 5.1 of Hu & Zhou (2024)."""

import math
from dataclasses import dataclass
from typing import Annotated, ClassVar

import numpy as np

from defcvr.config.settings import NonNegative, Positive, Settings, Share, one_of
from defcvr.data.table import Clock, Flags, Floats, Index
from defcvr.errors import DefcvrError

_RANK = 4
_PAPER_PERIOD = 5.0


@dataclass(frozen=True)
class Censoring:
    """What is seen of each row at the end of the period."""

    converted: Flags
    delay: Floats
    elapsed: Floats
    clock: Clock
    period: float


@dataclass
class Injection(Settings):
    """Clicks fall uniformly in a period; a delay has mean `exp(-w . x)` for MF features `x`.

    Attributes:
        period: L, in days. It is 5 if neither this nor `mislabel_ratio` is given.
        mislabel_ratio: The share of positives to hide; the period is solved for.
        sigma: The standard deviation of each element of `w`.
    """

    prefix: ClassVar[str] = "dataset.delay."
    distribution: Annotated[str, one_of("exponential", "weibull", "lognormal", "none")] = (
        "exponential"
    )
    period: Positive | None = None
    mislabel_ratio: Share | None = None
    sigma: NonNegative = 0.1
    weibull_shape: Positive = 2.0
    lognormal_sigma: Positive = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.period is not None and self.mislabel_ratio is not None:
            raise DefcvrError(
                "Give dataset.delay.period or dataset.delay.mislabel_ratio, not both: "
                "each follows from the other."
            )

    def censor(
        self, user: Index, item: Index, label: Flags, random: np.random.Generator
    ) -> Censoring:
        count = len(label)
        if self.distribution == "none":
            delay = np.where(label, 0, np.nan).astype(np.float32)
            return Censoring(label, delay, np.ones(count, np.float32), Clock(0.0, 1.0), 1.0)
        effects = [
            features @ random.normal(0, self.sigma, _RANK)
            for features in _mf_features(user, item, label, random)
        ]
        delay = self._unit_delays(count, random) * np.exp(-effects[0][user] - effects[1][item])
        remaining = 1 - random.random(count)
        period = self.period or _PAPER_PERIOD
        if self.mislabel_ratio is not None:
            # A positive is hidden just when delay / remaining reaches the period.
            period = float(np.quantile((delay / remaining)[label], 1 - self.mislabel_ratio))
        elapsed = period * remaining
        converted = label & (delay < elapsed)
        delay = np.where(converted, delay, np.nan).astype(np.float32)
        return Censoring(converted, delay, elapsed.astype(np.float32), Clock(), period)

    def _unit_delays(self, count: int, random: np.random.Generator) -> Floats:
        """Delays of mean 1."""
        if self.distribution == "weibull":
            shape = self.weibull_shape
            return random.weibull(shape, count) / math.gamma(1 + 1 / shape)
        if self.distribution == "lognormal":
            return random.lognormal(-(self.lognormal_sigma**2) / 2, self.lognormal_sigma, count)
        return random.exponential(1, count)


def _mf_features(
    user: Index, item: Index, label: Flags, random: np.random.Generator
) -> list[Floats]:
    """User and item factors of the centred label matrix, each scaled to a mean square of 1.

    They come from eventual labels, so they shape the delays and are never shown to a model.
    """
    from scipy.sparse import coo_array

    shape = max(user.max() + 1, _RANK), max(item.max() + 1, _RANK)
    matrix = coo_array((label - label.mean(), (user, item)), shape)
    items = random.normal(size=(shape[1], _RANK))
    for _ in range(5):  # Alternating least squares with orthonormal factors.
        users = np.linalg.qr(matrix @ items).Q
        items = np.linalg.qr(matrix.T @ users).Q
    return [factors * math.sqrt(len(factors)) for factors in (users, items)]
