"""Reads the named columns of files and frames, and says where a cell cannot be read."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from defcvr.data.io import cells, dates
from defcvr.data.io.inputs import Advance, Input
from defcvr.data.io.options import Conventions, ParseOptions
from defcvr.data.times import NEVER, Micros, TimeAxis
from defcvr.errors import DefcvrError
from defcvr.system.progress import progress

T = TypeVar("T")
_MARK_NAMES = {".": "point", ",": "comma"}


@dataclass(frozen=True)
class Columns:
    """The columns to read, by what they hold.

    Attributes:
        optional_times: Read from the inputs that have them.
    """

    texts: Sequence[str] = ()
    numbers: Sequence[str] = ()
    times: Sequence[str] = ()
    optional_times: Sequence[str] = ()

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys([*self.texts, *self.numbers, *self.times]))


class Reader:
    """Reads the inputs of one log, whose times must all have a zone or all lack one.

    Attributes:
        trained: The conventions of a model's training data, when reading rows to score.
        found: The conventions of what was read so far.
    """

    def __init__(self, options: ParseOptions, trained: Conventions | None = None) -> None:
        self.options, self.trained, self.found = options, trained, Conventions()
        self.blank_rows = 0
        self._zones: dict[bool, str] = {}

    @property
    def zone(self) -> str | None:
        """The zone of the times read so far."""
        return self.options.timezone or ("UTC" if True in self._zones else None)

    @property
    def expects_points(self) -> bool:
        """Whether 1.234 is just over 1 in every column of a frame in which no cell has a comma."""
        if self.options.decimal:
            return self.options.decimal == "point"
        return not self.trained or all(marks == ["."] for marks in self.trained.decimals.values())

    def read(
        self,
        inputs: Sequence[Input],
        columns: Columns,
        convert: Callable[["Chunk"], T],
        title: str,
        whole_rows: bool = False,
    ) -> Iterator[T]:
        """`convert` of each chunk in order; it runs while the next chunk is being parsed.

        With `whole_rows`, chunks hold every column. Blank rows of text or of a sheet are skipped,
        unless the file has nothing but features, all of which may be missing.
        """
        scans = [_InputScan(self, each, columns) for each in inputs]
        with progress(title, len(inputs)) as advance, ThreadPoolExecutor(1) as pool:
            pending = None
            for scan in scans:
                for chunk in self._chunks(scan, whole_rows, advance):
                    ready, pending = pending, pool.submit(convert, chunk)
                    if ready:
                        yield ready.result()
            if pending:
                yield pending.result()

    def _chunks(self, scan: "_InputScan", whole_rows: bool, advance: Advance) -> Iterator["Chunk"]:
        own = [name for name in scan.input.names if name not in scan.input.partitions]
        only_features = whole_rows and len(own) == max(len(scan.required.intersection(own)), 1)
        skips_blanks, start = scan.input.has_blank_rows and not only_features, scan.input.first_row
        for rows in scan.input.batches(None if whole_rows else scan.wanted, advance):
            chunk = Chunk(scan, rows, np.arange(start, start + len(rows)))
            start += len(rows)
            yield self._without_blanks(chunk) if skips_blanks else chunk

    def _without_blanks(self, chunk: "Chunk") -> "Chunk":
        blank = np.ones(len(chunk.rows), bool)
        for name, column in zip(chunk.rows.schema.names, chunk.rows.columns, strict=True):
            if name not in chunk.input.partitions:
                blank &= cells.is_empty(column)
            if not blank.any():
                return chunk
        self.blank_rows += int(blank.sum())
        return replace(chunk, rows=chunk.rows.filter(~blank), numbers=chunk.numbers[~blank])

    def report(self) -> dict[str, Any]:
        """What it has found, in JSON's types."""
        found = {"conventions": asdict(self.found), "zones": list(self._zones.items())}
        return found | {"blank_rows": self.blank_rows}

    def include(self, reports: Sequence[dict[str, Any]], whole: str | None) -> None:
        """The `report`s of other readers. If they read parts of one `whole`, these must agree."""
        found = Conventions()
        for report in reports:
            self.blank_rows += report["blank_rows"]
            for zoned, place in report["zones"]:
                self.note_zone(zoned, partial(str, place))
            for conventions in (found, self.found):
                conventions.include(Conventions(**report["conventions"]))
        mixed = [name for name, marks in found.decimals.items() if len(marks) > 1]
        if whole and mixed and not self.options.decimal:
            raise DefcvrError(
                f"{whole}: column '{mixed[0]}' seems to have decimal commas in some parts, and "
                "points in others. Set dataset.decimal to comma or point."
            )
        if whole and not all(found.orders.values()):
            raise DefcvrError(
                f"{whole} has the day first in some dates, and the month in others. Mend them."
            )

    def note_zone(self, zoned: bool, where: Callable[[], str]) -> None:
        if zoned not in self._zones:
            self._zones[zoned] = where()
        if len(self._zones) == 2 and self.options.timezone is None:
            raise DefcvrError(
                f"Some times have a zone ({self._zones[True]}) and some do not "
                f"({self._zones[False]}). Set dataset.timezone to the zone of those without, "
                "such as UTC or Europe/Paris."
            )


class _InputScan:
    """An input with its columns found. It looks through the whole input to settle a doubt."""

    def __init__(self, reader: Reader, input: Input, columns: Columns) -> None:
        self.required = {input.find(name) for name in columns.names}
        present = filter(input.has, columns.optional_times)
        columns = replace(columns, times=[*columns.times, *present])
        self.reader, self.input, self._columns = reader, input, columns
        self.actual = {name: input.find(name) for name in columns.names}
        self.wanted = list(dict.fromkeys(self.actual.values())) or input.names[:1]
        self._marks: dict[str, str] = {}
        self._searched = False

    def _text_cells(self, names: Sequence[str]) -> Iterator[tuple[str, pa.Array]]:
        for rows in self.input.batches(self.wanted, lambda share: None):
            for name in names:
                column = self.input.column(rows, self.actual[name])
                column = cells.filled(column, self.reader.options.missing)
                if pa.types.is_string(column.type):
                    yield name, column

    @cached_property
    def _fitting_orders(self) -> list[str]:
        return dates.fitting_orders(column for _, column in self._text_cells(self._columns.times))

    def orders(self, date: str) -> list[str]:
        """The orders in which `date` may be meant. If they give two days, it is refused."""
        fitting, trained = self._fitting_orders, self.reader.trained
        self.reader.found.note_orders(date, fitting)
        settled = trained.orders_of(date) if trained else []
        if not (fitting and settled):
            return fitting
        return settled if set(settled) & set(fitting) else settled + fitting

    def decimal(self, name: str, column: pa.Array) -> str:
        """The decimal mark of a column, of which these are some cells.

        The input's own cells decide. In rows to score they must not change what a cell would mean
        alone, so such a cell is refused.
        """
        shown = self._shown_mark(name, column)
        for separator in ".,":
            alone = self._mark_alone(name, separator)
            if not (shown or alone):
                reason = "may have decimals or thousands. Set dataset.decimal to comma or point."
                cells.refuse_ambiguous(column, separator, reason)
            elif self.reader.trained and shown and alone and shown != alone:
                reason = (
                    f"is expected to have a decimal {_MARK_NAMES[alone]}, but other numbers here "
                    f"have a decimal {_MARK_NAMES[shown]}. Set dataset.decimal="
                    f"{_MARK_NAMES[shown]} if that holds for all, or else mend them."
                )
                cells.refuse_ambiguous(column, separator, reason)
        mark = shown or self._mark_alone(name, ".") or "."
        self.reader.found.note_decimal(name, mark, self.input.delimiter)
        return mark

    def _shown_mark(self, name: str, column: pa.Array) -> str | None:
        """The mark that the column shows anywhere in the input, or else that another one shows."""
        options = self.reader.options
        if not self._searched:
            self._note_mark(name, column)
        if name not in self._marks and not self._searched:
            self._searched = True
            times = self._columns.times if options.time_unit else ()
            for other, more in self._text_cells([*self._columns.numbers, *times]):
                self._note_mark(other, more)
        others = () if options.decimal else self._marks.values()
        return self._marks.get(name) or next(iter(others), None)

    def _note_mark(self, name: str, column: pa.Array) -> None:
        if name not in self._marks and (mark := cells.decimal_mark(column)):
            self._marks[name] = mark

    def _mark_alone(self, name: str, separator: str) -> str | None:
        """The mark for 1.234 or 1,234, by its `separator`, where no other cell shows one."""
        stated, trained = self.reader.options.decimal, self.reader.trained
        if stated:
            return "," if stated == "comma" else "."
        if trained and (marks := trained.marks(name)):
            mark, *others = marks
            return mark if not others and trained.applies(mark, self.input.delimiter) else None
        # Semicolons hint at decimal commas, so there a plain 1.234 is in doubt too.
        return "." if separator == "." and self.input.delimiter != ";" else None


@dataclass(frozen=True)
class Chunk:
    """Rows as their input holds them, and their `numbers` in it, from 1 below the header."""

    scan: _InputScan
    rows: pa.RecordBatch
    numbers: np.ndarray

    @property
    def input(self) -> Input:
        return self.scan.input

    def raw(self, name: str) -> pa.Array:
        return self.input.column(self.rows, self.scan.actual[name])

    def text(self, name: str) -> pa.DictionaryArray:
        with self._cells(name):
            return cells.as_text(self.raw(name))

    def flag(self, name: str) -> pa.Array:
        with self._cells(name):
            return cells.as_flag(self.raw(name))

    def number(self, name: str) -> pa.Array:
        with self._cells(name):
            return cells.as_number(self._filled(name), partial(self.scan.decimal, name))

    def time(self, name: str) -> Micros:
        """Moments on the log's axis; NEVER where the cell is empty."""
        reader = self.scan.reader
        options = reader.options
        with self._cells(name):
            if options.time_unit and not pa.types.is_temporal(self.raw(name).type):
                numbers = np.asarray(self.number(name))
                return dates.counted_time(numbers, options.time_unit, options.missing, "time_unit")
            column = self._filled(name)
            micros, zoned = dates.as_time(
                column, options.date_format, self.scan.orders, options.missing
            )
        for kind in (True, False):
            if (found := (zoned == kind) & (micros != NEVER)).any():
                reader.note_zone(kind, lambda: self._place(name, int(found.argmax())))
        if options.timezone:
            return np.where(zoned, micros, TimeAxis(options.timezone).moments(micros))
        return micros

    def delay(self, name: str, delay_unit: str | None) -> Micros:
        """Lengths of time, from durations or from numbers; NEVER where the cell is empty."""
        with self._cells(name):
            if pa.types.is_duration(self.raw(name).type):
                micros = self.raw(name).cast(pa.duration("us"), safe=False).cast(pa.int64())
                return np.asarray(micros.fill_null(NEVER))
            if (spelled := dates.spelled_delay(self._filled(name))) is not None:
                return spelled
            numbers, missing = np.asarray(self.number(name)), self.scan.reader.options.missing
            if delay_unit is None:
                reason = "holds numbers. Set dataset.delay_unit to what they count: d, h, m or s."
                raise cells.CellError(None, reason)
            return dates.counted_time(numbers, delay_unit, missing, "delay_unit")

    def require(self, name: str, good: np.ndarray, reason: str) -> None:
        """Refuses the first cell of the column that is not `good`."""
        with self._cells(name):
            cells.require(good, reason)

    def _filled(self, name: str) -> pa.Array:
        return cells.filled(self.raw(name), self.scan.reader.options.missing)

    def _place(self, name: str, index: int) -> str:
        cell = cells.without_offset(cells.plain(self.raw(name)[index : index + 1]))
        value = cell.cast(pa.string())[0].as_py() or ""
        return (
            f"{self.input.label}, row {self.numbers[index]}, column "
            f"'{self.scan.actual[name]}': {value[:60]!r}"
        )

    @contextmanager
    def _cells(self, name: str) -> Iterator[None]:
        column = f"{self.input.label}: column '{self.scan.actual[name]}'"
        try:
            yield
        except cells.CellError as error:
            place = column if error.index is None else self._place(name, error.index)
            raise DefcvrError(f"{place} {error.reason}") from None
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
            raise DefcvrError(f"{column} cannot be read: {str(error)[:200]}") from None
