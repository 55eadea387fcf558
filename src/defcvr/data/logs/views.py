"""A cut log's extent and groups, for the analyses that replay it or sum over it."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from defcvr.data.logs.cut import Cut
from defcvr.data.table import Clock, Codes, Index
from defcvr.data.times import DAY, Axis, from_days

EMPTY = "(empty)"
"""The label of the group whose cells are empty."""


@dataclass(frozen=True)
class Span:
    """A log's extent, in days on an axis whose whole numbers are midnights."""

    first_click: float
    last_click: float
    cutoff: float
    end: float
    clock: Clock
    axis: Axis

    @classmethod
    def of(cls, cut: Cut) -> "Span":
        axis = cut.log.axis
        first, last = (axis.wall(cut.log.facts[name]) / DAY for name in ("first", "last"))
        return cls(
            first, last, cut.wall(cut.cutoff) / DAY, cut.wall(cut.end) / DAY, cut.clock, axis
        )

    def label(self, day: float) -> str:
        """A point on the axis, for people: `2024-03-01` or `day 53`."""
        return self.axis.spell(from_days(day))


@dataclass(frozen=True)
class Groups:
    """Positions in `labels`, which ascend, for the rows of `Table.store` and for the test rows."""

    labels: list[str]
    store: Index
    test: Index

    @classmethod
    def by_day(cls, cut: Cut) -> "Groups":
        days, group = numbered(cut.click_times(np.concatenate([cut.train, cut.test])) // DAY)
        labels = [cut.log.axis.spell(day * DAY) for day in days.tolist()]
        return cls(labels, group[: len(cut.train)], group[len(cut.train) :])

    @classmethod
    def by_text(cls, cut: Cut, codes: Codes, values: pa.Array) -> "Groups":
        order = np.asarray(pc.sort_indices(values), np.int64)
        rank = np.append(np.argsort(order), len(order))
        used, group = numbered(rank[codes[np.concatenate([cut.train, cut.test])]])
        labels = pa.concat_arrays([values.take(order), pa.array([EMPTY])]).take(used)
        return cls(labels.to_pylist(), group[: len(cut.train)], group[len(cut.train) :])


def numbered(keys: np.ndarray) -> tuple[np.ndarray, Codes]:
    """`np.unique` with its inverse, without sorting, for keys that span a small range."""
    low = keys.min()
    used = np.bincount(keys - low) > 0
    return np.flatnonzero(used) + low, (np.cumsum(used, dtype=np.int32) - 1)[keys - low]
