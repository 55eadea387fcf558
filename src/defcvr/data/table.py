"""The rows that a model learns from, whether they are ratings or clicks. Times are in days."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from defcvr.system.memory import is_mapped, release_pages

Codes = NDArray[np.int32]
ExtraCodes = NDArray[np.uint8]
Floats = NDArray[np.floating]
Flags = NDArray[np.bool_]
Index = NDArray[np.integer]
Score = Callable[[Codes], Floats]

_ROWS_AT_ONCE = 2**18
_MAPPED_BYTES = 2**26
"""How much of a large memory-mapped store is in memory at a time."""


def slices(count: int) -> list[slice]:
    """Runs of rows whose temporary arrays take a few megabytes."""
    return [slice(at, at + _ROWS_AT_ONCE) for at in range(0, count, _ROWS_AT_ONCE)]


def sums(group: Index, values: ArrayLike | None, groups: int = 0) -> Floats:
    """The sum of the values in each group, numbered from 0; with None, the count."""
    return np.bincount(group, values, groups).astype(np.float64, copy=False)


def distinct(keys: Index, bound: int) -> tuple[Index, Index]:
    """The keys that occur, ascending, and each key's place among them. All are below `bound`."""
    if bound > 30 * len(keys):  # A table of mostly empty places would waste memory.
        return np.unique(keys, return_inverse=True)
    occurs = np.zeros(bound, bool)
    occurs[keys] = True
    found, place = np.flatnonzero(occurs), np.empty(bound, np.int32)
    place[found] = np.arange(len(found))
    return found, place.take(keys).astype(np.intp)


@dataclass(frozen=True)
class Clock:
    """How delays are measured.

    A recorded delay `d` stands for the interval `[d, d + resolution)`. A conversion counts if its
    recorded delay is at most `window`, and is seen if that delay is below the row's elapsed time.
    """

    window: float = math.inf
    resolution: float = 0.0

    @property
    def maturity(self) -> float:
        """The elapsed time from which a row's label is final."""
        return float(np.float32(self.window + self.resolution))


@dataclass(frozen=True)
class Table:
    """What was known about each observed row at the cut-off.

    Attributes:
        store: Field codes, rows x fields. It may be memory-mapped and hold other rows too, so
            read it through `codes`.
        converted: Whether a conversion has been seen.
        delay: From click to conversion; NaN where none has been seen.
        elapsed: From click to the end of observation; infinite where the label is known to be
            final. It is above 0 in rows to train on.
        weight: How many clicks each row stands for; None for one each.
        propensity: The chance that the row was observed, if known.
        columns: Further values per row that a method's parts have prepared.
        rows: The positions in `store` of this table's rows; None for all.
        extra: The codes of `Encoder.extras` for the rows of `store`, if there are any.
        noise: The `sampling_noise` of the weights, if it is known. It is 1 for counts of clicks.
    """

    store: Codes
    converted: Flags
    delay: Floats
    elapsed: Floats
    weight: Floats | None = None
    propensity: Floats | None = None
    columns: dict[str, Floats] = field(default_factory=dict)
    rows: Index | None = None
    extra: ExtraCodes | None = None
    noise: float | None = None

    @classmethod
    def final(cls, codes: Codes, converted: Flags) -> "Table":
        """Rows whose labels are final and whose delays are unknown."""
        count = len(converted)
        unknown = np.full(count, np.nan, np.float32)
        return cls(codes, converted, unknown, np.full(count, np.inf, np.float32))

    def __len__(self) -> int:
        return len(self.converted)

    def codes(self, index: Index | slice = slice(None)) -> Codes:
        """The field codes of the chosen rows."""
        return self._read(self.store, index)

    def wide_codes(self, index: Index | slice = slice(None)) -> Codes:
        """The field codes followed by the extra ones: what a `Predictor` reads."""
        if self.extra is None:
            return self.codes(index)
        return np.hstack([self.codes(index), self._read(self.extra, index)])

    def _read(self, store: NDArray[Any], index: Index | slice = slice(None)) -> NDArray[Any]:
        return _gather(store, index if self.rows is None else self.rows[index])

    def apply(self, function: Callable[..., Floats], *columns: Floats) -> Floats:
        """`function(wide_codes(), *columns)`, without holding the codes of all rows at once."""
        result = np.empty(len(self))
        for part in slices(len(self)):
            result[part] = function(self.wide_codes(part), *(column[part] for column in columns))
        return result

    def field(self, at: int) -> Codes:
        """One field's codes, without copying the others."""
        codes = np.empty(len(self), self.store.dtype)
        for part in slices(len(self)):
            codes[part] = self._read(self.store[:, at], part)
        return codes

    def gathered(self, groups: Sequence[Index]) -> Iterator["Table"]:
        """The rows of each group, without extras.

        Even a few scattered rows touch all of a large store, so many groups are read at once.
        """
        step = max(_piece(self.store) // max(len(groups[0]), 1), 1) if _is_large(self.store) else 1
        for at in range(0, len(groups), step):
            some = groups[at : at + step]
            ends = np.cumsum([len(group) for group in some[:-1]], dtype=int)
            codes = np.split(self.codes(np.concatenate(some)), ends)
            for group, own in zip(some, codes, strict=True):
                yield replace(self.take(group.astype(np.intp)), store=own, rows=None, extra=None)

    def take(self, index: Index) -> "Table":
        """The chosen rows. Their codes are not copied."""
        return Table(
            self.store,
            self.converted[index],
            self.delay[index],
            self.elapsed[index],
            None if self.weight is None else self.weight[index],
            None if self.propensity is None else self.propensity[index],
            {name: column[index] for name, column in self.columns.items()},
            index if self.rows is None else self.rows[index],
            self.extra,
            self.noise,
        )

    def sample(self, count: int) -> Index:
        """The positions of `count` rows, in order; the same ones every time."""
        return np.sort(np.random.default_rng(0).choice(len(self), count, replace=False))

    def joined(self, other: "Table") -> "Table":
        """These rows, then those of another table with the same columns."""

        def both(name: str) -> Any:
            first, second = getattr(self, name), getattr(other, name)
            return None if first is None else np.concatenate([first, second])

        shared = self.store is other.store and self.rows is not None and other.rows is not None
        extra = self.extra if shared else None
        if not shared and self.extra is not None and other.extra is not None:
            extra = np.concatenate([self._read(self.extra), other._read(other.extra)])
        return Table(
            self.store if shared else np.concatenate([self.codes(), other.codes()]),
            both("converted"),
            both("delay"),
            both("elapsed"),
            both("weight"),
            both("propensity"),
            columns={k: np.concatenate([v, other.columns[k]]) for k, v in self.columns.items()},
            rows=both("rows") if shared else None,
            extra=extra,
            noise=self.noise,
        )

    def with_columns(self, **columns: Floats) -> "Table":
        added = {name: column.astype(np.float32, copy=False) for name, column in columns.items()}
        return replace(self, columns=self.columns | added)

    def population_weight(self) -> Floats | None:
        """How many rows of the population each row stands for; None if all stand for as many."""
        if self.propensity is None:
            return self.weight
        return (1 if self.weight is None else self.weight) / self.propensity


def _piece(store: NDArray[Any]) -> int:
    """How many of its rows are in memory at a time, if it is large."""
    return _MAPPED_BYTES // max(store.strides[0], 1)


def _is_large(store: NDArray[Any]) -> bool:
    return len(store) > 2 * _piece(store) and is_mapped(store)


def _gather(store: NDArray[Any], rows: Index | slice) -> NDArray[Any]:
    """`store[rows]`. A large mapped store is read piece by piece, and each piece is given back."""

    def read(some: Index | slice) -> NDArray[Any]:
        # `take` is several times faster than indexing, but would first copy a whole column.
        return store[some] if isinstance(some, slice) or store.ndim == 1 else store.take(some, 0)

    if not _is_large(store):
        return np.asarray(read(rows))
    if isinstance(rows, slice):
        rows = np.arange(*rows.indices(len(store)))
    if not len(rows) or np.ptp(rows) < 2 * _piece(store):
        found = read(rows)
        release_pages(store)
        return found
    found, pieces = np.empty((len(rows), *store.shape[1:]), store.dtype), rows // _piece(store)
    for number in np.flatnonzero(np.bincount(pieces)):
        chosen = np.flatnonzero(pieces == number)
        found[chosen] = _gather(store, rows[chosen])
    return found
