"""Reads rows to score, a batch at a time. `writing` writes results in the same way."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from defcvr.data.encoder import CONSTANT, Categorical, Encoder, Numeric
from defcvr.data.io.inputs import FrameInput, Input
from defcvr.data.io.opening import open_files
from defcvr.data.io.options import Conventions, ParseOptions
from defcvr.data.io.reader import Chunk, Columns, Reader
from defcvr.data.io.writing import writing
from defcvr.data.table import Codes, Floats
from defcvr.data.times import DAY, NEVER, TimeAxis, TimeGrid, unit
from defcvr.errors import DefcvrError

__all__ = ["read", "writing"]


@dataclass(frozen=True)
class EncodedRows:
    """Consecutive rows of an input.

    Attributes:
        rows: From a frame, only the columns that were read; else all of them, unchanged.
        codes: Wide.
        elapsed: The `number` column, or the days from the `time` column to `as_of`; NaN if empty.
        blank_rows: How many were skipped so far.
    """

    rows: pa.RecordBatch
    codes: Codes
    elapsed: Floats | None
    blank_rows: int


def reader_of(hints: Mapping[str, Any]) -> Reader:
    settings = dict(hints)
    conventions = settings.pop("conventions", None)
    trained = None if conventions is None else Conventions(**conventions)
    return Reader(ParseOptions(**settings), trained)


def read(
    source: Any,
    encoder: Encoder,
    hints: Mapping[str, Any] | None = None,
    *,
    number: str | None = None,
    time: str | None = None,
    as_of: str | None = None,
    click_time: str | None = None,
    resolution: float = 0.0,
    label: str = "The table",
) -> Iterator[EncodedRows]:
    """The rows of files, an input or a frame, converted as in training; at least one batch.

    Args:
        hints: `provenance["reading"]` of the data that the model was trained on. Without
            `conventions` in them, each file settles its own decimal mark and order of dates.
        number: A further column to read, of elapsed times.
        time: Or a column of click times, whose elapsed time at `as_of` is wanted. It is counted in
            whole ticks of `resolution` days, as in training.
        click_time: The column that gives the hour and the weekday. By default it is the encoder's
            `time_column`, in the inputs that have one.
        label: What messages call a frame.
    """
    if time and as_of is None:
        raise DefcvrError(f"Set as_of to the moment up to which time since '{time}' is counted.")
    reader = reader_of(hints or {})
    options = reader.options
    texts = [field.name for field in encoder.inputs if isinstance(field, Categorical)]
    numbers = [f.name for f in encoder.inputs if isinstance(f, Numeric) and f != CONSTANT]
    clock_column = click_time or encoder.time_column
    wanted = Columns(
        texts,
        [*numbers, number] if number else numbers,
        [name for name in (time, click_time) if name],
        [clock_column] if clock_column else [],
    )
    is_file = isinstance(source, str | Path | Input)
    if isinstance(source, str | Path):
        inputs = open_files(source, wanted.names, options)
    else:
        inputs = [source if is_file else FrameInput(source, label)]

    def days_since(click: np.ndarray) -> Floats:
        if options.time_unit is None and str(as_of)[-1:].isalpha() and "-" not in str(as_of):
            raise DefcvrError(f"as_of={as_of} is not a date or time, such as 2024-03-01.")
        # Only the size of a number of days shows that it is a spreadsheet's.
        in_days = options.time_unit and unit(options.time_unit) == DAY
        first = int(click.min(initial=NEVER)) if in_days else 0
        axis = TimeAxis(reader.zone, options.time_unit, first)
        grid = TimeGrid(axis, max(round(resolution * DAY), 1))
        now = grid.floor(grid.axis.parse("as_of", str(as_of)))
        return np.where(click == NEVER, np.nan, grid.between(grid.times(click), now) / DAY)

    def convert(chunk: Chunk) -> EncodedRows:
        columns = {name: chunk.text(name) for name in texts}
        columns |= {name: chunk.number(name) for name in numbers}
        features = pa.record_batch(columns) if columns else chunk.rows.select([])
        times = {
            name: chunk.time(name)
            for name in {time, clock_column}
            if name and chunk.input.has(name)
        }
        elapsed = wall = None
        if clock_column in times:
            wall = TimeAxis(encoder.zone or reader.zone).local(times[clock_column])
        if time:
            elapsed = days_since(times[time])
            chunk.require(time, ~(elapsed < 0), f"is after as_of={as_of}. Choose a later as_of.")
        elif number:
            elapsed = np.asarray(chunk.number(number))
            chunk.require(number, ~(elapsed < 0), "is below 0, which no elapsed time can be.")
        return EncodedRows(chunk.rows, encoder.encode(features, wall), elapsed, reader.blank_rows)

    return reader.read(inputs, wanted, convert, "Scoring", whole_rows=is_file)
