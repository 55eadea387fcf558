"""Reads rows to score and writes results, a batch at a time."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from defcvr.data.encoder import Encoder, Numeric
from defcvr.data.io.conventions import Conventions
from defcvr.data.io.inputs import Frame, ParseOptions, Part, open_files
from defcvr.data.io.reader import Chunk, Columns, Reader
from defcvr.data.io.writing import writing
from defcvr.data.logs import features
from defcvr.data.table import Codes, Floats
from defcvr.data.times import DAY, NEVER, Axis
from defcvr.errors import DefcvrError

__all__ = ["read", "writing"]

_FEW_VALUES = 20_000


@dataclass(frozen=True)
class Piece:
    """Consecutive rows of an input.

    Attributes:
        rows: From a file, all its columns unchanged; from a frame, only those that were read.
        columns: The encoder's inputs, as dictionary-encoded text and float64.
        codes: `encoder.encode(columns)`.
        extra: The `number` column, or the days from the `time` column to `as_of`; NaN where empty.
        blank_rows: How many were skipped so far.
    """

    rows: pa.RecordBatch
    columns: pa.RecordBatch
    codes: Codes
    extra: Floats | None
    blank_rows: int


def read(
    source: Any,
    encoder: Encoder,
    hints: Mapping[str, Any] | None = None,
    *,
    number: str | None = None,
    time: str | None = None,
    as_of: str | None = None,
    resolution: float = 0.0,
) -> Iterator[Piece]:
    """The rows of a file, folder, glob or frame, converted as in training; at least one piece.

    Args:
        hints: `hints()` of the source that the model was trained on. Without `conventions` in
            them, each file settles its own decimal mark and order of dates.
        number: A further column to read, of elapsed times.
        time: Or a column of click times, whose elapsed time at `as_of` is wanted. It is counted in
            whole ticks of `resolution` days, as in training.
    """
    settings = dict(hints or {})
    conventions = settings.pop("conventions", None)
    spelling = ParseOptions(**settings)
    fields = [field for field in encoder.inputs if field != features.CONSTANT]
    numbers = [field.name for field in fields if isinstance(field, Numeric)]
    texts = [field.name for field in fields if not isinstance(field, Numeric)]
    wanted = Columns(texts, numbers + ([number] if number else []), [time] if time else [])
    if time and as_of is None:
        raise DefcvrError(f"Set as_of to the moment up to which time since '{time}' is counted.")
    is_file = isinstance(source, str | Path)
    parts: list[Part] = (
        open_files(source, wanted.names, spelling) if is_file else [Frame(source, "The table")]
    )
    for part in parts:
        part.expect_repeats([f.name for f in fields if f.name in texts and f.size <= _FEW_VALUES])
    reader = Reader(spelling, None if conventions is None else Conventions(**conventions))

    def elapsed(chunk: Chunk, name: str) -> Floats:
        click = chunk.time(name)
        axis, tick = Axis(reader.zone, spelling.time_unit), max(round(resolution * DAY), 1)
        if spelling.time_unit is None and str(as_of)[-1:].isalpha() and "-" not in str(as_of):
            raise DefcvrError(f"as_of={as_of} is not a date or time, such as 2024-03-01.")
        now = axis.parse("as_of", str(as_of))
        if tick == DAY:
            click, now = axis.local(click), axis.wall(now)
        return np.where(click == NEVER, np.nan, (now // tick - click // tick) * (tick / DAY))

    def convert(chunk: Chunk) -> Piece:
        count = len(chunk.rows)
        columns = {name: chunk.text(name) for name in texts}
        columns |= {name: chunk.number(name) for name in numbers}
        columns = columns or {features.CONSTANT.name: pa.nulls(count, pa.float64())}
        extra = None
        if time:
            extra = elapsed(chunk, time)
            chunk.require(time, ~(extra < 0), f"is after as_of={as_of}. Choose a later as_of.")
        elif number:
            extra = np.asarray(chunk.number(number))
            chunk.require(number, ~(extra < 0), "is below 0, which no elapsed time can be.")
        codes = features.encode(encoder, columns, count)
        rows = chunk.sheet.part.as_stored(chunk.rows)
        return Piece(rows, pa.record_batch(columns), codes, extra, reader.blank_rows)

    return reader.read(parts, wanted, convert, "Scoring", whole_rows=is_file)
