"""What rows come from, as Arrow batches, and how its columns are found by name."""

import re
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from defcvr.errors import DefcvrError, suggest

BATCH = 2**17
"""Rows handled at a time."""
TITLE_LINES = 50
"""How far down the header may stand."""

Advance = Callable[[float], None]


class EmptyFileError(Exception):
    """The file has not even a header. Among other files, it is passed over."""


class Input(ABC):
    """One file, table or frame. A field of a struct counts as a column, as in `utm.source`.

    Attributes:
        label: What messages call it.
        names: Its columns, spelled as it spells them; without such fields.
        partitions: Those of them that come from its path.
        has_blank_rows: Whether a row of empty cells may be only a gap, as people leave them.
        is_empty: Whether it is known to have no rows.
        first_row: The number of its first row, if it is a later part of a file.
    """

    label: str
    names: list[str]
    partitions: Collection[str] = ()
    delimiter: str | None = None
    has_blank_rows = False
    is_empty = False
    first_row = 1

    @abstractmethod
    def batches(self, names: Sequence[str] | None, advance: Advance) -> Iterator[pa.RecordBatch]:
        """Its rows, from which `column` gets at least the `names` (None for all) that `find` gave.

        `advance` is told the share of the input that each step has read.
        """

    def parts(self) -> list["Input"]:
        """Pieces that can be pickled, and read side by side on other machines."""
        return [self]

    def type_of(self, name: str) -> pa.DataType | None:
        """The type of one of `names`, if it may be a struct."""
        return None

    def has(self, name: str) -> bool:
        return fold(name) in map(fold, [*self.names, *self._fields(name)])

    def find(self, name: str) -> str:
        """The column that `name` means: itself, or else the one that differs only in style."""
        names = [*self.names, *self._fields(name)]
        found = [n for n in names if n == name] or [n for n in names if fold(n) == fold(name)]
        if not found:
            shown = [n[:40] for n in names[:200]]
            raise DefcvrError(f"{self.label} has no column '{name}'. {suggest(name, shown)}")
        if len(found) > 1:
            raise DefcvrError(f"{self.label} has {len(found)} columns named '{name}'. Rename one.")
        return found[0]

    def path(self, name: str) -> tuple[str, ...]:
        """One of `names`, and the fields that lead from it to what `find` gave."""
        return self._fields(name).get(name, (name,))

    def holding(self, names: Sequence[str] | None) -> list[str]:
        """Those of `names` that hold what `find` gave; all for None."""
        return [*dict.fromkeys(self.path(name)[0] for name in names or self.names)]

    def column(self, rows: pa.RecordBatch, name: str) -> pa.Array:
        column, *fields = self.path(name)
        return pc.struct_field(rows[column], fields) if fields else rows[column]

    def _fields(self, name: str) -> dict[str, tuple[str, ...]]:
        """The paths into the struct that `name` starts with, unless it is a column's own name."""
        if "." not in name or name in self.names:
            return {}
        structs = (n for n in self.names if fold(name).startswith(f"{fold(n)}."))
        paths = (path for n in structs for path in _leaves((n,), self.type_of(n)))
        return {".".join(path): path for path in paths if len(path) > 1}


def _leaves(path: tuple[str, ...], kind: pa.DataType | None) -> Iterator[tuple[str, ...]]:
    if isinstance(kind, pa.StructType):
        for field in kind:
            yield from _leaves((*path, field.name), field.type)
    else:
        yield path


def flattened(table: pa.Table) -> pa.Table:
    """With a column for each field of a struct, under its dotted name."""
    has_struct = any(map(pa.types.is_struct, table.schema.types))
    return flattened(table.flatten()) if has_struct else table


def fold(name: str) -> str:
    """A column's name without its style: case, spaces, dashes and underscores."""
    return re.sub(r"[\s_\-\ufeff]", "", unicodedata.normalize("NFKC", name)).casefold()


def header_fit(cells: Sequence[str], wanted: Sequence[str]) -> tuple[int, int]:
    """Ranks a row as a header: by how many of the `wanted` names it holds, then by its length."""
    return len({*map(fold, wanted)} & {*map(fold, cells)}), len(cells)


class FrameInput(Input):
    """A pandas, Polars or Arrow table, or a mapping of columns."""

    def __init__(self, frame: Any, label: str) -> None:
        if isinstance(frame, Mapping):
            keys = list(frame)
        elif isinstance(frame, pa.Table | pa.RecordBatch):
            keys = frame.schema.names
        elif hasattr(frame, "__len__") and hasattr(frame, "columns"):
            keys = list(frame.columns)
        else:
            raise DefcvrError(
                f"{label} must be a pandas, Polars or Arrow table, not {type(frame).__name__}."
            )
        self.label, self.names = label, [str(key) for key in keys]
        self._types: dict[str, pa.DataType] = {}
        self._frame, self._keys = frame, dict(zip(self.names, keys, strict=True))

    def batches(self, names: Sequence[str] | None, advance: Advance) -> Iterator[pa.RecordBatch]:
        table = pa.table({name: self._column(name) for name in self.holding(names)})
        for start in range(0, max(len(table), 1), BATCH):
            batch = joined(table.slice(start, BATCH))
            advance(len(batch) / max(len(table), 1))
            yield batch

    def type_of(self, name: str) -> pa.DataType:
        if name not in self._types:
            self._types[name] = self._column(name).type
        return self._types[name]

    def _column(self, name: str) -> pa.Array | pa.ChunkedArray:
        column = self._frame[self._keys[name]]
        if isinstance(column, pa.Array | pa.ChunkedArray):
            return column
        if isinstance(column, str) or not hasattr(column, "__iter__"):
            raise DefcvrError(
                f"{self.label} has one value for '{name}', not a column. Give a list, or score "
                "one row with predict_one."
            )
        if hasattr(column, "to_arrow"):
            return column.to_arrow()
        try:
            return pa.array(column, from_pandas=True)
        except (pa.ArrowException, OverflowError):  # Python objects of several types
            return pa.array([_cell(cell) for cell in column], pa.string())


def _cell(value: Any) -> str | None:
    text = str(value)
    return None if not isinstance(value, str) and text in ("None", "nan", "NaT", "<NA>") else text


def joined(table: pa.Table) -> pa.RecordBatch:
    return pa.record_batch([c.combine_chunks() for c in table.columns], names=table.column_names)
