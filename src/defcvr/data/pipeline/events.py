"""A whole log as events: every click and every conversion, at absolute times.

Nothing here depends on the cut-off, so one reading serves them all.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from copy import copy
from dataclasses import asdict
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from defcvr.data.io.inputs import Input, joined
from defcvr.data.io.options import ParseOptions
from defcvr.data.io.reader import Chunk, Columns, Reader
from defcvr.data.pipeline import relational
from defcvr.data.pipeline.cache import CacheEntry, cached
from defcvr.data.pipeline.filters import Where, matching
from defcvr.data.pipeline.layout import ColumnRoles, Layout, after
from defcvr.data.pipeline.relational import collect, local
from defcvr.data.table import Flags, Index
from defcvr.data.times import NEVER, Micros, TimeAxis, unit

COUNTED = "(clicks)"
"""The name of the column of weights that we add to rows which stand for several clicks."""


class Events:
    """Reads a log, or finds it in the cache. A click is known by its row, counted from 0.

    Args:
        inputs: Opens the clicks, and the conversions if they are apart.
        cache_key: What names this log in the cache; None to hold it in memory.

    Attributes:
        click_time: Of each row; NEVER where the cell is empty, or the row is no click.
        repeated: For each row, whether an earlier click has the same key.
        conversions: The `row` and the `time` of each, and its `roles.outcomes` under the names of
            the roles. A click may have several. Those of a key are with its earliest click.
        unmatched: Those whose key has no click, without `row`.
        joined: Whether conversions are rows of their own, tied to their clicks by the key.
        borrowed: The outcomes that such conversions take from their click's row.
        lone_refunds: The rows that have a refund and no conversion.
        leaks: The features that only the conversions have. `roles` is without them.
        left_out: How many rows of the inputs do not count, by the reason.
        conventions: The clicks' `Conventions`, in JSON's types.
    """

    def __init__(
        self,
        inputs: Callable[[], tuple[list[Input], list[Input]]],
        roles: ColumnRoles,
        options: ParseOptions,
        cache_key: tuple[Any, ...] | None,
    ) -> None:
        self._inputs, self._options, self.cache_key = inputs, options, cache_key
        self._entry = cached(cache_key, lambda entry: self._fill(entry, roles))
        self._clicks, self._summary = self._entry.table("clicks"), self._entry.json("summary")
        self._further_texts: dict[str, pa.ChunkedArray] = {}
        self.click_time: Micros = self._entry.array("click_time", np.int64)
        self.repeated: Flags = self._entry.array("repeated", np.bool_)
        self.conversions = self._entry.table("conversions")
        self.unmatched = self._entry.table("unmatched")
        self.joined: bool = self._summary["joined"]
        self.borrowed: list[str] = self._summary["borrowed"]
        self.lone_refunds: Index = self._entry.array("lone_refunds", np.int64)
        self.leaks: list[str] = self._summary["leaks"]
        self.left_out: Counter[str] = Counter(self._summary["left_out"])
        self.conventions: dict[str, Any] = self._summary["conventions"]
        self.roles = roles.without(self.leaks)
        self.axis = TimeAxis(self._summary["zone"], options.time_unit, self._summary["first"])
        self.release()  # What reading and joining took.

    def _fill(self, entry: CacheEntry, roles: ColumnRoles) -> None:
        _read(entry, roles, self._options, *self._inputs())

    def __len__(self) -> int:
        return len(self.click_time)

    def count(self, rows: Index | Flags | None = None) -> int:
        """How many rows of the inputs these stand for; by default, all that there are."""
        if rows is None:
            return len(self)
        return int(np.count_nonzero(rows)) if rows.dtype == bool else len(rows)

    def with_conversions(self, conversions: pa.Table) -> "Events":
        """The same clicks, with other `conversions`."""
        changed = copy(self)
        changed.conversions = conversions
        return changed

    def release(self) -> None:
        """Gives back the memory of the cached columns, until they are next used."""
        self._entry.release()

    def text(self, name: str) -> pa.DictionaryArray:
        """Any column of the clicks. One without a role as text is read when first asked for."""
        is_held = f"text:{name}" in self._clicks.schema.names
        column = self._clicks[f"text:{name}"] if is_held else self._further(name)
        return column.unify_dictionaries().combine_chunks()

    def _further(self, name: str) -> pa.ChunkedArray:
        def convert(chunk: Chunk) -> pa.RecordBatch:
            return pa.record_batch({"text": chunk.text(name)})

        def fill(entry: CacheEntry) -> None:
            reader, (clicks, _) = Reader(self._options), self._inputs()
            entry.put_table("clicks", reader.read(clicks, Columns([name]), convert, "Reading"))

        if name not in self._further_texts:
            entry = cached(self.cache_key and (*self.cache_key, name), fill)
            self._further_texts[name] = entry.table("clicks")["text"]
        return self._further_texts[name]

    def has(self, name: str) -> bool:
        """Whether the clicks have such a column."""
        return self._inputs()[0][0].has(name)

    def number(self, name: str) -> np.ndarray:
        """NaN where the cell is empty."""
        return np.asarray(self._clicks[f"number:{name}"])

    def clicked(self) -> Flags:
        """False for the displays that were not clicked."""
        if self.roles.clicked is None:
            return np.ones(len(self), bool)
        return np.asarray(self._clicks["clicked"])

    def ever_converted(self) -> Flags:
        """Which rows have any conversion, however late."""
        converted = np.zeros(len(self), bool)
        converted[np.asarray(self.conversions["row"])] = True
        return converted

    def place(self, row: int) -> str:
        """Where a user finds this row."""
        sizes = self._summary["input_sizes"]
        label = list(sizes)[np.searchsorted(np.cumsum(list(sizes.values())), row, side="right")]
        place = f"row {self._clicks['number'][int(row)]}"
        return f"{place} of {label}" if len(sizes) > 1 else place

    def batches(self, rows: Index, least: int = 0) -> Iterator[tuple[Index, pa.RecordBatch]]:
        """The chosen rows, which ascend, a few at a time and in bounded memory.

        Args:
            least: The rows of the log that a batch should span, if more than usual.
        """
        start, stored = 0, self._clicks.to_batches()
        step = least * len(stored) // len(self) + 1
        for at in range(0, len(stored), step):
            batch = (
                joined(pa.Table.from_batches(stored[at : at + step])) if step > 1 else stored[at]
            )
            low, high = np.searchsorted(rows, np.array([start, start + len(batch)], rows.dtype))
            if high > low or start == 0:
                chosen = rows[low:high]
                yield chosen, batch if len(chosen) == len(batch) else batch.take(chosen - start)
                self.release()
            start += len(batch)

    def features(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """The features of one of `batches`, under their own names."""
        texts = [f"text:{name}" for name in self.roles.categorical]
        numbers = [f"number:{name}" for name in self.roles.numeric]
        return batch.select(texts + numbers).rename_columns(list(self.roles.features))

    def identity(self, rows: Index, batch: pa.RecordBatch, features: bool) -> dict[str, pa.Array]:
        """The key and the click time of one of `batches`, and its features if asked for."""
        roles, time = self.roles, self.click_time[rows]
        columns = {roles.key: batch[f"text:{roles.key}"]} if roles.key else {}
        if self.axis.time_unit:
            columns[roles.click_time] = pa.array(time / unit(self.axis.time_unit))
        else:
            columns[roles.click_time] = pa.array(time, pa.timestamp("us", self.axis.zone))
        if features:
            columns |= zip(roles.features, self.features(batch).columns, strict=True)
        for name, column in columns.items():
            if pa.types.is_dictionary(column.type):
                kind = self._summary["integer_types"].get(name, "string")
                columns[name] = column.dictionary_decode().cast(kind)
        return columns


def _read(
    entry: CacheEntry,
    roles: ColumnRoles,
    options: ParseOptions,
    clicks: list[Input],
    conversions: list[Input],
) -> None:
    """Fills the entry of an `Events`. Without `conversions`, they are a column of the clicks."""
    layout, reader = Layout(roles, clicks, conversions), Reader(options)
    held, summary = _read_clicks(entry, reader, clicks, layout)
    roles, table, click_time = layout.roles, entry.table("clicks"), held.pop("click_time")
    is_click = _having(table, roles.clicks_where)
    click_time[~is_click] = NEVER
    if (click_time == NEVER).all():
        raise layout.no_time()
    if layout.may_confuse_events and is_click[_having(table, roles.conversions_where, False)].any():
        raise layout.confused_events()

    keyed, repeated = None, np.zeros(len(click_time), bool)
    if roles.key:
        keyed = _KeyedClicks(table[f"text:{roles.key}"], click_time, is_click)
        repeated[np.asarray(keyed.repeated["row"])] = True
    refunded = held.get("refund_time", np.full(len(click_time), NEVER)) != NEVER
    if keyed and conversions:
        given = _read_conversions(reader, conversions, layout)
        timed = np.asarray(given["time"]) != NEVER
        found = keyed.join(given.select(["key", "time"]), np.arange(len(given)))
        if len(given) and not len(found) and len(known := keyed.keys.filter(is_click).drop_null()):
            raise layout.no_match(given["key"][0].as_py(), known[0].as_py())
        found, chosen = found.filter(pc.field("time") != NEVER), np.ones(len(given), bool)
        theirs = {name: np.asarray(given[name]) for name in ("time", *layout.theirs)}
        rows = np.asarray(found["row"])
        if roles.is_delay:
            time = after(click_time[rows], np.asarray(found["time"]))
            found = found.set_column(1, "time", [time])
        for role in layout.own:
            found = found.append_column(role, [held[role][rows]])
        refunded[rows] = False
    else:
        theirs, chosen = held, _having(table, roles.conversions_where)
        timed = chosen & (held["time"] != NEVER)
        found = _own_conversions(held["time"], timed, is_click & ~repeated, keyed)
        refunded &= chosen & ~timed
    source, unmatched = np.asarray(found["source"]), timed.copy()
    unmatched[source] = False
    for role in theirs.keys() - {"time"}:
        found = found.append_column(role, [theirs[role][source]])

    entry.put_array("click_time", [click_time])
    entry.put_array("repeated", [repeated])
    entry.put_table("conversions", [found.select(["row", "time", *roles.outcomes])])
    entry.put_table("unmatched", [pa.table({n: c[unmatched] for n, c in theirs.items()})])
    entry.put_array("lone_refunds", [np.flatnonzero(refunded).astype(np.int64)])
    left_out = {
        "repeated_keys": int(repeated.sum()),
        "blank_rows": reader.blank_rows,
        "conversions_without_click": int(unmatched.sum()),
        "further_conversions": len(found) - len(found["row"].unique()),
        "conversions_without_time": int((chosen & ~timed).sum()),
    }
    summary |= {"zone": reader.zone, "first": int(click_time.min())}
    entry.put_json("summary", summary | layout.summary(left_out))


def _having(table: pa.Table, values: Where, required: bool = True) -> Flags:
    return matching(values, lambda name: table[f"text:{name}"], len(table), required)


def _read_clicks(
    entry: CacheEntry, reader: Reader, inputs: list[Input], layout: Layout
) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """Stores the clicks. Returns their `Layout.click_cells`, and the inputs' summary."""
    roles = layout.roles
    # These grow in place. The allocator would keep the memory of many pieces after joining them.
    cells: dict[tuple[str, np.dtype], bytearray] = defaultdict(bytearray)
    types: dict[str, set[str]] = {name: set() for name in roles.texts}
    sizes: Counter[str] = Counter()

    def convert(chunk: Chunk) -> pa.RecordBatch:
        for name, column in layout.click_cells(chunk).items():
            cells[name, column.dtype] += column.tobytes()
        for name in roles.texts:
            types[name].add(str(chunk.raw(name).type))
        sizes[chunk.input.label] += len(chunk.rows)
        return pa.record_batch(
            {"number": chunk.numbers.astype(np.uint32)}
            | {f"text:{name}": chunk.text(name) for name in layout.texts}
            | {f"number:{name}": chunk.number(name) for name in roles.numbers}
            | ({"clicked": chunk.flag(roles.clicked)} if roles.clicked else {})
        )

    entry.put_table("clicks", reader.read(inputs, layout.click_columns, convert, "Reading the log"))
    summary = {"input_sizes": sizes, "integer_types": integer_types(types)}
    summary["conventions"] = asdict(reader.found)
    return {name: np.frombuffer(data, kind) for (name, kind), data in cells.items()}, summary


def integer_types(types: Mapping[str, Collection[str]]) -> dict[str, Any]:
    """The columns of text that every input stores as integers of one type, and its name."""
    alike = {name: min(kinds) for name, kinds in types.items() if len(kinds) == 1}
    return {name: kind for name, kind in alike.items() if re.fullmatch(r"u?int\d+", kind)}


class _KeyedClicks:
    """Joins conversions to the clicks by their keys."""

    def __init__(self, keys: pa.ChunkedArray, time: Micros, is_click: Flags) -> None:
        self.keys = keys.cast(pa.string())
        rows = pa.table({"row": np.arange(len(time)), "key": self.keys, "time": time})
        self._clicks = rows if is_click.all() else rows.filter(is_click)
        self.repeated = collect(relational.repeated_clicks(local(self._clicks)))

    def join(self, conversions: pa.Table, source: Index) -> pa.Table:
        """From their `key` and `time` to `row`, `time` and `source`."""
        frames = conversions.append_column("source", [source]), self._clicks, self.repeated
        return collect(relational.attributed(*map(local, frames)))


def _own_conversions(
    time: Micros, converted: Flags, kept: Flags, clicks: _KeyedClicks | None
) -> pa.Table:
    """From the clicks' own table. Those in rows that are not `kept` go to their key's click.

    `source` is the row that held each.
    """
    rows = np.flatnonzero(converted & kept)
    own = pa.table({"row": rows, "time": time[rows], "source": rows})
    if clicks is None:
        return own
    rows = np.flatnonzero(converted & ~kept)
    moved = clicks.join(pa.table({"key": clicks.keys.take(rows), "time": time[rows]}), rows)
    return pa.concat_tables([own, moved])


def _read_conversions(reader: Reader, inputs: list[Input], layout: Layout) -> pa.Table:
    """The `key` and the `Layout.conversion_cells` of the rows that are conversions."""
    key, wanted = str(layout.roles.key), layout.roles.conversions_where

    def convert(chunk: Chunk) -> pa.RecordBatch:
        return pa.record_batch(
            {"key": chunk.text(key).dictionary_decode()}
            | {f"text:{name}": chunk.text(name) for name in wanted}
            | layout.conversion_cells(chunk)
        )

    columns = layout.conversion_columns
    given = pa.Table.from_batches(reader.read(inputs, columns, convert, "Reading the conversions"))
    return given.filter(_having(given, wanted)) if wanted else given


def reported(conversions: pa.Table) -> Micros:
    """The `relational.reported` of each."""
    if "report_time" not in conversions.schema.names:
        return np.asarray(conversions["time"])
    known = relational.reported(nw.col("time"), nw.col("report_time"))
    return np.asarray(collect(local(conversions).select(time=known))["time"])
