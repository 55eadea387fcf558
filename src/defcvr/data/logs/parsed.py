"""A whole log, parsed and joined to its conversions. Nothing here depends on the cut-off."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from defcvr.data.io.inputs import ParseOptions, Part
from defcvr.data.io.reader import Chunk, Columns, Reader
from defcvr.data.logs.shelf import Shelf
from defcvr.data.table import Codes, Flags, Index
from defcvr.data.times import NEVER, Axis, Micros, unit
from defcvr.errors import DefcvrError


@dataclass(frozen=True)
class Layout:
    """What the columns of a log mean.

    Attributes:
        truth: Further columns of numbers, which only a simulated log has.
    """

    click_time: str
    conversion_time: str
    categorical: tuple[str, ...] = ()
    numeric: tuple[str, ...] = ()
    key: str | None = None
    weight: str | None = None
    propensity: str | None = None
    clicked: str | None = None
    truth: tuple[str, ...] = ()
    spelling: ParseOptions = ParseOptions()  # noqa: RUF009

    @property
    def features(self) -> tuple[str, ...]:
        return (*self.categorical, *self.numeric)

    @property
    def texts(self) -> list[str]:
        return _distinct(self.key, *self.categorical)

    @property
    def numbers(self) -> list[str]:
        return _distinct(*self.numeric, self.weight, self.propensity, *self.truth)

    @property
    def names(self) -> list[str]:
        times = self.click_time, self.conversion_time
        return _distinct(*times, *self.texts, *self.numbers, self.clicked)

    def without(self, features: Sequence[str]) -> "Layout":
        return replace(
            self,
            categorical=tuple(name for name in self.categorical if name not in features),
            numeric=tuple(name for name in self.numeric if name not in features),
        )


def _distinct(*names: str | None) -> list[str]:
    return [name for name in dict.fromkeys(names) if name is not None]


def factorize(column: pa.ChunkedArray) -> tuple[Codes, pa.Array]:
    """Dictionary-encoded text as positions in one list of values, and -1 where it is empty."""
    chunks = column.unify_dictionaries().chunks
    codes = np.concatenate([np.asarray(chunk.indices.fill_null(-1)) for chunk in chunks])
    return codes, chunks[0].dictionary


def parse(shelf: Shelf, layout: Layout, clicks: list[Part], conversions: list[Part]) -> None:
    """Fills the shelf that a `Log` reads."""
    leaks = [
        name
        for name in layout.features
        if conversions and conversions[0].has(name) and not clicks[0].has(name)
    ]
    layout = layout.without(leaks)
    reader = Reader(layout.spelling)
    times = [layout.click_time] if conversions else [layout.click_time, layout.conversion_time]
    columns = Columns(_distinct(*layout.texts, layout.clicked), layout.numbers, times)
    types: dict[str, set[pa.DataType]] = {name: set() for name in layout.texts}
    sizes: Counter[str] = Counter()
    moments: list[list[Micros]] = [[] for _ in times]

    def convert(chunk: Chunk) -> pa.RecordBatch:
        for pieces, name in zip(moments, times, strict=True):
            pieces.append(chunk.time(name))
        sizes[chunk.sheet.part.label] += len(chunk.rows)
        for name, seen in types.items():
            seen.add(chunk.raw(name).type)
        return pa.record_batch(
            {"number": chunk.numbers.astype(np.uint32)}
            | {f"text:{name}": chunk.text(name) for name in layout.texts}
            | {f"number:{name}": chunk.number(name) for name in layout.numbers}
            | ({"clicked": chunk.flag(layout.clicked)} if layout.clicked else {})
        )

    shelf.put_table("rows", reader.read(clicks, columns, convert, "Reading the log"))
    click = np.concatenate(moments[0])
    if not (click != NEVER).any():
        raise DefcvrError(f"{clicks[0].label} has no row with a time in '{layout.click_time}'.")
    conversion = np.full(len(click), NEVER) if conversions else np.concatenate(moments[1])
    moments.clear()
    facts: dict[str, Any] = {"latest": max(_latest(click), _latest(conversion))}
    facts["conventions"] = asdict(reader.found)  # Of the clicks alone, which are what is scored.
    repeated = np.zeros(len(click), bool)
    if layout.key:
        keys, values = factorize(shelf.table("rows")[f"text:{layout.key}"])
        repeated = _repeats(keys, click)
        owners, moment = keys, conversion
        if conversions:
            owners, moment, counts = _read_conversions(reader, layout, conversions, values)
            facts |= counts | {"latest": max(facts["latest"], _latest(moment))}
        first = np.full(len(values) + 1, NEVER)
        np.minimum.at(first, owners[owners >= 0], moment[owners >= 0])
        conversion = np.where(keys >= 0, first[keys], conversion)
    for name, array in {"click": click, "conversion": conversion, "repeated": repeated}.items():
        shelf.put_array(name, [array])
    facts |= {
        "zone": reader.zone,
        "first": int(click.min()),
        "last": _latest(click),
        "leaks": leaks,
        "integers": {
            name: str(kind)
            for name, (kind, *others) in types.items()
            if pa.types.is_integer(kind) and not others
        },
        "blank_rows": reader.blank_rows,
        "parts": sizes,
    }
    shelf.put_json("facts", facts)


def _latest(moments: Micros) -> int:
    return int(moments.max(where=moments != NEVER, initial=-NEVER))


def _repeats(keys: Codes, click: Micros) -> Flags:
    """Every row but the earliest of each key."""
    shared = np.flatnonzero((keys >= 0) & (np.bincount(keys + 1)[keys + 1] > 1))
    shared = shared[np.lexsort((click[shared], keys[shared]))]
    repeated = np.zeros(len(keys), bool)
    repeated[shared[1:][np.diff(keys[shared]) == 0]] = True
    return repeated


def _read_conversions(
    reader: Reader, layout: Layout, parts: list[Part], keys: pa.Array
) -> tuple[Codes, Micros, dict[str, int]]:
    """Each conversion's position in `keys` (-1 if it has no click), its moment, and counts."""
    key, time = str(layout.key), layout.conversion_time
    pieces = list(
        reader.read(
            parts,
            Columns([key], times=[time]),
            lambda chunk: (chunk.text(key).dictionary_decode(), chunk.time(time)),
            "Reading the conversions",
        )
    )
    named = pa.chunked_array([text for text, _ in pieces])
    owners = np.asarray(pc.index_in(named, keys).fill_null(-1))
    moment = np.concatenate([moments for _, moments in pieces])
    if len(owners) and len(keys) and (owners < 0).all():
        raise DefcvrError(
            f"No '{key}' in {parts[0].label} (such as {named[0].as_py()!r}) matches one of the "
            f"clicks (such as {keys[0].as_py()!r}). Check dataset.key."
        )
    timed = moment != NEVER
    matched = owners[timed & (owners >= 0)]
    counts = {
        "timeless": int((~timed).sum()),
        "orphans": int(timed.sum()) - len(matched),
        "further": len(matched) - len(np.unique(matched)),
    }
    return owners, moment, counts


def parse_column(shelf: Shelf, name: str, spelling: ParseOptions, clicks: list[Part]) -> None:
    """Fills a shelf with one more column of the clicks, as text."""
    batches = Reader(spelling).read(
        clicks, Columns([name]), lambda c: pa.record_batch({"text": c.text(name)}), "Reading"
    )
    shelf.put_table("rows", batches)


class Log:
    """Every row of a log, in the order of its files.

    Attributes:
        layout: Without the features in `facts["leaks"]`, which only the conversions have.
        click: NEVER where the cell is empty.
        conversion: The first one; NEVER if there is none.
        repeated: Whether an earlier click has the same key.
    """

    def __init__(self, shelf: Shelf, layout: Layout) -> None:
        self.shelf = shelf
        self.facts: dict[str, Any] = shelf.json("facts")
        self.layout = layout.without(self.facts["leaks"])
        self.axis = Axis(self.facts["zone"], layout.spelling.time_unit, self.facts["first"])
        self.click: Micros = shelf.array("click", np.int64)
        self.conversion: Micros = shelf.array("conversion", np.int64)
        self.repeated: Flags = shelf.array("repeated", np.bool_)
        self._rows = shelf.table("rows")

    def __len__(self) -> int:
        return len(self.click)

    def text(self, name: str) -> pa.ChunkedArray:
        return self._rows[f"text:{name}"]

    def number(self, name: str) -> np.ndarray:
        """NaN where the cell is empty."""
        return np.asarray(self._rows[f"number:{name}"])

    def clicked(self) -> Flags:
        return (
            np.asarray(self._rows["clicked"]) if self.layout.clicked else np.ones(len(self), bool)
        )

    def place(self, row: int) -> str:
        """Where a user finds this row."""
        parts = self.facts["parts"]
        part = list(parts)[np.searchsorted(np.cumsum(list(parts.values())), row, side="right")]
        return f"row {self._rows['number'][int(row)]}" + (f" of {part}" if len(parts) > 1 else "")

    def batches(self, rows: Index) -> Iterator[tuple[Index, pa.RecordBatch]]:
        """The chosen rows, which ascend, a few at a time and in bounded memory."""
        start = 0
        for batch in self._rows.to_batches():
            low, high = np.searchsorted(rows, np.array([start, start + len(batch)], rows.dtype))
            if high > low or start == 0:
                chosen = rows[low:high]
                yield chosen, batch if len(chosen) == len(batch) else batch.take(chosen - start)
                self.shelf.release()
            start += len(batch)

    def features(self, batch: pa.RecordBatch) -> dict[str, pa.Array]:
        return {name: batch[f"text:{name}"] for name in self.layout.categorical} | {
            name: batch[f"number:{name}"] for name in self.layout.numeric
        }

    def identity(self, rows: Index, batch: pa.RecordBatch, features: bool) -> dict[str, pa.Array]:
        """The key and the click time of one of `batches`, and its features if asked for."""
        layout, click = self.layout, self.click[rows]
        columns = {layout.key: batch[f"text:{layout.key}"]} if layout.key else {}
        if self.axis.time_unit:
            columns[layout.click_time] = pa.array(click / unit(self.axis.time_unit))
        else:
            columns[layout.click_time] = pa.array(click, pa.timestamp("us", self.axis.zone))
        if features:
            columns |= self.features(batch)
        for name, column in columns.items():
            if pa.types.is_dictionary(column.type):
                kind = self.facts["integers"].get(name, "string")
                columns[name] = column.dictionary_decode().cast(kind)
        return columns
