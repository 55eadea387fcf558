"""A snapshot's extent and groups, for the analyses that replay it or sum over it."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from defcvr.data.pipeline.snapshot import EMPTY, Snapshot
from defcvr.data.table import Clock, Codes, Index, distinct
from defcvr.data.times import DAY, NEVER, TimeAxis, from_days


@dataclass(frozen=True)
class Span:
    """A log's extent, in days on an axis whose whole numbers are midnights."""

    first_click: float
    last_click: float
    cutoff: float
    end: float
    clock: Clock
    axis: TimeAxis

    @classmethod
    def of(cls, snapshot: Snapshot) -> "Span":
        grid, axis, clicks = snapshot.grid, snapshot.events.axis, snapshot.events.click_time
        last = clicks.max(where=clicks != NEVER, initial=axis.first)
        return cls(
            first_click=axis.wall(axis.first) / DAY,
            last_click=axis.wall(last) / DAY,
            cutoff=grid.wall(snapshot.cutoff) / DAY,
            end=grid.wall(snapshot.end) / DAY,
            clock=snapshot.clock,
            axis=axis,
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
    def of(cls, snapshot: Snapshot, by: str | None) -> "Groups":
        """By the text of any column of the clicks; with None, by click day."""
        rows = np.concatenate([snapshot.train, snapshot.test])
        if by is None:
            days, group = numbered(snapshot.click_times(rows) // DAY)
            labels = [snapshot.events.axis.spell(day * DAY) for day in days.tolist()]
        else:
            text = snapshot.events.text(by)
            order = np.asarray(pc.sort_indices(text.dictionary), np.int64)
            rank = np.append(np.argsort(order), len(order))  # Empty cells come last.
            used, group = numbered(rank[np.asarray(text.indices.fill_null(-1))[rows]])
            ordered = pa.concat_arrays([text.dictionary.take(order), pa.array([EMPTY])])
            labels = ordered.take(used).to_pylist()
        return cls(labels, group[: len(snapshot.train)], group[len(snapshot.train) :])


def numbered(keys: np.ndarray) -> tuple[Index, Codes]:
    """`distinct`, for keys that may be large or negative, such as days."""
    low = int(keys.min())
    found, place = distinct(keys - low, int(keys.max()) - low + 1)
    return found + low, place.astype(np.int32)
