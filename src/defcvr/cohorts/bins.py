"""Runs of periods that share one value of an effect."""

import math
from dataclasses import dataclass

import numpy as np

from defcvr.data.table import Floats, Index


@dataclass(frozen=True)
class Bins:
    """Bin `i` holds the periods from `edges[i]` up to `edges[i + 1]`. Negative ones lie ahead."""

    edges: Index

    @classmethod
    def widening(cls, first: int, stop: int, detail: float) -> "Bins":
        """Single periods for the latest `detail` or so, and ever wider bins before and ahead."""
        edges = [0]
        while (age := edges[-1]) < max(stop, 1):
            edges.append(age + max(int(min(2 * (age / detail) ** 2, 10 * age / detail)), 1))
        ahead = [-(2**power) for power in range(math.ceil(math.log2(max(-first, 1))), -1, -1)]
        return cls(np.array([*ahead, *edges]))

    def __len__(self) -> int:
        return len(self.edges) - 1

    @property
    def starts(self) -> Index:
        return self.edges[:-1]

    @property
    def widths(self) -> Index:
        return np.diff(self.edges)

    @property
    def middles(self) -> Floats:
        return self.starts + self.widths / 2

    def of(self, periods: Index) -> Index:
        by_period = np.repeat(np.arange(len(self)), self.widths)
        return by_period.take(periods - self.edges[0], mode="clip")
