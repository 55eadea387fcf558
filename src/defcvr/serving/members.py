"""The members of a predictor: the terms whose sum is its logit. These need no torch."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np

from defcvr.data.curve import DelayCurve
from defcvr.data.encoder import FIRST, Attribute, Categorical, Encoder
from defcvr.data.table import Codes, Floats

Arrays = dict[str, np.ndarray]
Fields = tuple[int, ...]
"""The positions of the one column, or the pair of columns, that a table of effects depends on."""


class Stored(ABC):
    """A part of a predictor that is stored as a description in JSON and named arrays."""

    kind: ClassVar[str]
    """Its name in a stored model. It never changes."""

    @property
    @abstractmethod
    def columns(self) -> Mapping[int, int]:
        """The positions that it reads in the wide codes, and how many codes each had in training.

        The encoder may have grown since.
        """

    @abstractmethod
    def dump(self) -> tuple[dict[str, Any], Arrays]: ...

    @classmethod
    @abstractmethod
    def restore(
        cls, stored: Mapping[str, Any], arrays: Arrays, encoder: Encoder, curve: DelayCurve
    ) -> Self:
        """The inverse of `dump`. It raises a ValueError if the pieces do not fit together."""


class Member(Stored):
    """A term of the logit."""

    @abstractmethod
    def logit(self, codes: Codes) -> Floats: ...

    def row_logit(self, codes: Sequence[int]) -> float:
        """`logit` of one row. A member that can spares the cost of making and indexing arrays."""
        return self.logit(np.array([codes], np.int32)).item()

    @abstractmethod
    def scaled(self, factor: float) -> Self:
        """The member whose logit is this one's times `factor`."""


class DelayModel(Stored):
    @abstractmethod
    def arrived(self, codes: Codes, elapsed: Floats) -> Floats:
        """The chance that a conversion, if there is one, has come after `elapsed` days."""


def as_trained(encoder: Encoder, sizes: Sequence[int]) -> Encoder:
    """The encoder's first fields, without the values that they have gained since these sizes."""
    inputs = tuple(
        replace(each, values=each.values[: size - FIRST]) if isinstance(each, Categorical) else each
        for each, size in zip(encoder.inputs, sizes, strict=False)
    )
    attributes = encoder.attributes[: len(sizes) - len(inputs)]
    trained = Encoder(inputs, tuple(replace(a, codes=a.codes[: sizes[a.of]]) for a in attributes))
    if trained.sizes != tuple(sizes):
        raise ValueError(f"a part expects fields of the sizes {[*sizes]}, not {[*encoder.sizes]}")
    return trained


def check_columns(columns: Mapping[int, int], encoder: Encoder) -> None:
    """Raises a ValueError unless the encoder has a part's `columns`, as they were or grown."""
    known = dict(enumerate(encoder.columns))
    for at, size in columns.items():
        if type(at) is not int or at not in known:
            raise ValueError(f"a part reads column {at}, and there are {len(known)}")
        least = FIRST if isinstance(known[at], Categorical | Attribute) else known[at].size
        if not min(least, known[at].size) <= size <= known[at].size:
            raise ValueError(
                f"the sizes of '{known[at].name}' differ: {size} in a part, {known[at].size} now"
            )


@dataclass(frozen=True)
class Additive(Member):
    """`intercept + sum of tables[fields][the row's codes in those fields]`.

    Attributes:
        tables: Each has an axis for each of its fields, which may be any columns of the wide codes.
    """

    kind = "additive"
    intercept: float
    tables: Mapping[Fields, Floats] = field(default_factory=dict)

    @classmethod
    def from_vector(
        cls, intercept: float, effects: Floats, sizes: Fields, pairs: tuple[Fields, ...] = ()
    ) -> "Additive":
        """From the effects of all fields and then all pairs, one after another."""
        tables, start = {}, 0
        for fields in (*((at,) for at in range(len(sizes))), *pairs):
            shape = [sizes[at] for at in fields]
            tables[fields] = effects[start : start + np.prod(shape)].reshape(shape)
            start += tables[fields].size
        return cls(intercept, tables)

    def vector(self) -> Floats:
        """The inverse of `from_vector`."""
        return np.concatenate([table.ravel() for table in self.tables.values()])

    @property
    def columns(self) -> Mapping[int, int]:
        return {
            at: size
            for fields, table in self.tables.items()
            for at, size in zip(fields, table.shape, strict=True)
        }

    @property
    def sizes(self) -> tuple[int, ...]:
        """Those that `from_vector` was given."""
        return tuple(len(table) for fields, table in self.tables.items() if len(fields) == 1)

    @property
    def pairs(self) -> tuple[Any, ...]:
        return tuple(fields for fields in self.tables if len(fields) == 2)

    def effect(self, fields: Fields, codes: Codes) -> Floats:
        if len(fields) == 1:  # Faster than an index.
            return self.tables[fields].take(codes[:, fields[0]])
        return self.tables[fields][tuple(codes[:, at] for at in fields)]

    def logit(self, codes: Codes) -> Floats:
        total = np.full(len(codes), self.intercept)
        for fields in self.tables:
            total += self.effect(fields, codes)
        return total

    def row_logit(self, codes: Sequence[int]) -> float:
        total = self.intercept
        for fields, table in self.tables.items():
            if len(fields) == 1:
                total += table.item(codes[fields[0]])
            else:
                total += table.item(codes[fields[0]], codes[fields[1]])
        return total

    def scaled(self, factor: float) -> Self:
        tables = {fields: factor * table for fields, table in self.tables.items()}
        return replace(self, intercept=factor * self.intercept, tables=tables)

    def dump(self) -> tuple[dict[str, Any], Arrays]:
        arrays = {str(place): table for place, table in enumerate(self.tables.values())}
        return {"intercept": self.intercept, "tables": list(self.tables)}, arrays

    @classmethod
    def restore(
        cls, stored: Mapping[str, Any], arrays: Arrays, encoder: Encoder, curve: DelayCurve
    ) -> Self:
        tables = {tuple(fields): arrays[str(at)] for at, fields in enumerate(stored["tables"])}
        member = cls(float(stored["intercept"]), tables)
        check_columns(sizes := member.columns, encoder)
        for fields, table in tables.items():
            if table.shape != tuple(sizes[at] for at in fields) or not np.isfinite(table).all():
                raise ValueError(f"the effects of the fields {fields} do not fit, or are infinite")
        return member
