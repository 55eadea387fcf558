"""From a user's columns to field codes, in the same way in training and in prediction."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from defcvr.data.table import Codes, ExtraCodes
from defcvr.data.times import DAY, HOUR, NEVER, Micros

UNSEEN, MISSING, RARE, FIRST = range(4)
"""Every field's reserved codes. Its own values count from FIRST."""

_KEY_STRIDE, _KEY_RANGE = 16_777_259, 2**31 - 1
"""Primes. The stride exceeds any usual vocabulary, so that two fields' tokens do not overlap."""

Column: TypeAlias = pa.Array | pa.ChunkedArray


@dataclass(frozen=True)
class Categorical:
    """Text. `values[i]` has code `FIRST + i`; the `rare` values share one code."""

    name: str
    values: tuple[str, ...]
    rare: tuple[str, ...] = ()

    @property
    def size(self) -> int:
        return FIRST + len(self.values)

    def grown(self, values: Sequence[str]) -> "Categorical":
        """With codes for the values that are new. Every known value keeps its code."""
        known = {*self.values, *self.rare}
        new = tuple(value for value in dict.fromkeys(values) if value not in known)
        return replace(self, values=self.values + new)

    @cached_property
    def _known(self) -> pa.Array:
        return pa.array([None, *self.values, *self.rare], pa.string())

    def encode(self, column: Column) -> Codes:
        if isinstance(column, pa.DictionaryArray):  # Each distinct text is looked up once.
            codes = np.append(self.encode(column.dictionary), np.int32(MISSING))
            return codes.take(np.asarray(column.indices.fill_null(-1)))
        position = pc.index_in(column, value_set=self._known, skip_nulls=False)
        return self._code_at.take(np.asarray(position.fill_null(-1)))

    @cached_property
    def _code_at(self) -> Codes:
        parts = [MISSING], np.arange(FIRST, self.size), np.full(len(self.rare), RARE), [UNSEEN]
        return np.concatenate(parts).astype(np.int32)

    @cached_property
    def codes_by_text(self) -> dict[str | None, int]:
        """What `encode` gives for None and for each known text."""
        return dict(zip([None, *self.values, *self.rare], self._code_at[:-1].tolist(), strict=True))


@dataclass(frozen=True)
class Numeric:
    """A number in bins: its code is `FIRST` plus the count of `edges` at or below it."""

    name: str
    edges: tuple[float, ...]

    @property
    def size(self) -> int:
        return FIRST + len(self.edges) + 1

    def encode(self, column: Column) -> Codes:
        values = np.asarray(column, np.float64)
        codes = FIRST + np.searchsorted(self.edges, values, side="right")
        return np.where(np.isnan(values), MISSING, codes).astype(np.int32)

    def code(self, value: float) -> int:
        return MISSING if value != value else FIRST + bisect_right(self.edges, value)


CONSTANT = Numeric("(no features)", ())
"""The one field of a model that has no features. It needs no column, and is always MISSING."""


@dataclass(frozen=True)
class Attribute:
    """A side feature, which follows from the code of field number `of`: `codes[that code]`."""

    name: str
    of: int
    codes: tuple[int, ...]

    @cached_property
    def size(self) -> int:
        return max(self.codes) + 1

    @cached_property
    def lookup(self) -> Codes:
        return np.array(self.codes, np.int32)


@dataclass(frozen=True)
class Cycle:
    """A click's place in a cycle: its code is `FIRST + (time // step + phase) % steps`."""

    name: str
    step: int
    steps: int
    phase: int = 0

    @property
    def size(self) -> int:
        return FIRST + self.steps

    def code(self, wall: Any) -> Any:
        """Of one time, or of each."""
        return FIRST + (wall // self.step + self.phase) % self.steps

    def encode(self, wall: Micros) -> Codes:
        return np.where(wall == NEVER, MISSING, self.code(wall)).astype(np.int32)


HOUR_OF_DAY = Cycle("hour", HOUR, 24)
WEEKDAY = Cycle("weekday", DAY, 7, phase=3)
"""Monday is first; 1970 began on a Thursday."""
_CYCLES = {cycle.name: cycle for cycle in (HOUR_OF_DAY, WEEKDAY)}


@dataclass(frozen=True)
class Encoder:
    """The fields of a model: one per input column, then the side features.

    After the fields come the extras, `fine` and then `cycles`, which only trees and `auto` read.
    The codes of both together are the wide codes.

    Attributes:
        cross_bits: If above 0, logistic regression also gets every pair of fields, hashed into
            `2 ** cross_bits` buckets.
        pairs: Pairs of fields whose every combination has a bias of its own.
        stored_hash_keys: A stored model's `hash_keys`.
        fine: Each numeric input again, in bins as narrow as a byte allows.
        cycles: Those that the log's click times can tell.
        time_column, zone: Where training found the click times, and the zone of its wall clock.
    """

    inputs: tuple[Categorical | Numeric, ...]
    attributes: tuple[Attribute, ...] = ()
    cross_bits: int = 0
    pairs: tuple[tuple[int, int], ...] = ()
    stored_hash_keys: tuple[int, ...] = ()
    fine: tuple[Numeric, ...] = ()
    cycles: tuple[Cycle, ...] = ()
    time_column: str | None = None
    zone: str | None = None

    @property
    def fields(self) -> tuple[Categorical | Numeric | Attribute, ...]:
        return *self.inputs, *self.attributes

    @property
    def sizes(self) -> tuple[int, ...]:
        """How many codes each field has."""
        return tuple(field.size for field in self.fields)

    @property
    def extras(self) -> tuple[Numeric | Cycle, ...]:
        return *self.fine, *self.cycles

    @property
    def columns(self) -> tuple[Categorical | Numeric | Attribute | Cycle, ...]:
        """What each column of the wide codes stands for."""
        return *self.fields, *self.extras

    @property
    def fine_columns(self) -> dict[str, int]:
        """Each numeric input's name, and the position of its fine bins in the wide codes."""
        return {each.name: at for at, each in enumerate(self.fine, len(self.fields))}

    @property
    def cycle_columns(self) -> dict[str, int]:
        """The positions of `hour` and `weekday` in the wide codes, as far as the log has them."""
        return {c.name: at for at, c in enumerate(self.cycles, len(self.fields) + len(self.fine))}

    @property
    def hash_keys(self) -> tuple[int, ...]:
        """What each field adds to its codes before crosses are hashed, whatever its size."""
        usual = (at * _KEY_STRIDE % _KEY_RANGE for at in range(len(self.fields)))
        return self.stored_hash_keys or tuple(usual)

    def encode(self, columns: pa.Table | pa.RecordBatch, wall: Micros | None = None) -> Codes:
        """Wide codes, from text (categorical) and float64 (numeric) columns.

        Args:
            wall: The click times on the log's wall clock. Without them the cycles are MISSING.
        """
        return np.hstack([self.encode_fields(columns), self.encode_extras(columns, wall)])

    def encode_extras(self, columns: pa.Table | pa.RecordBatch, wall: Micros | None) -> ExtraCodes:
        codes = np.full((len(self.extras), len(columns)), MISSING, np.uint8)
        for at, each in enumerate(self.extras):
            if isinstance(each, Numeric):
                codes[at] = each.encode(columns[each.name])
            elif wall is not None:
                codes[at] = each.encode(wall)
        return np.ascontiguousarray(codes.T)

    def encode_fields(self, columns: pa.Table | pa.RecordBatch) -> Codes:
        codes = np.empty((len(self.inputs), len(columns)), np.int32)
        for at, field in enumerate(self.inputs):
            codes[at] = MISSING if field == CONSTANT else field.encode(columns[field.name])
        return self.complete(np.ascontiguousarray(codes.T))

    def complete(self, codes: Codes) -> Codes:
        """The codes of the input fields, followed by those of the side features."""
        if not self.attributes:
            return codes
        side = [f.lookup[codes[:, f.of]] for f in self.attributes]
        return np.column_stack([codes, *side])

    def without_attributes(self) -> "Encoder":
        return replace(self, attributes=())

    def to_json(self) -> dict[str, Any]:
        inputs = [
            {"name": f.name, "edges": f.edges}
            if isinstance(f, Numeric)
            else {"name": f.name, "values": f.values, "rare": f.rare}
            for f in self.inputs
        ]
        attributes = [{"name": f.name, "of": f.of, "codes": f.codes} for f in self.attributes]
        return {
            "inputs": inputs,
            "attributes": attributes,
            "cross_bits": self.cross_bits,
            "pairs": self.pairs,
            "fine": [{"name": f.name, "edges": f.edges} for f in self.fine],
            "cycles": [cycle.name for cycle in self.cycles],
            "time_column": self.time_column,
            "zone": self.zone,
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Encoder":
        inputs = tuple(
            Numeric(f["name"], tuple(f["edges"]))
            if "edges" in f
            else Categorical(f["name"], tuple(f["values"]), tuple(f["rare"]))
            for f in stored["inputs"]
        )
        side = tuple(Attribute(f["name"], f["of"], tuple(f["codes"])) for f in stored["attributes"])
        return cls(
            inputs,
            side,
            stored["cross_bits"],
            tuple((a, b) for a, b in stored.get("pairs", ())),
            fine=tuple(Numeric(f["name"], tuple(f["edges"])) for f in stored.get("fine", ())),
            cycles=tuple(_CYCLES[name] for name in stored.get("cycles", ())),
            time_column=stored.get("time_column"),
            zone=stored.get("zone"),
        )
