"""Reads rows to score and writes results, a batch at a time."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from defcvr.data.encoder import Encoder, Numeric
from defcvr.data.logs import features
from defcvr.data.logs.axis import DAY, NEVER, Axis
from defcvr.data.logs.cells import CellError, holds_any, plain
from defcvr.data.logs.conventions import Conventions
from defcvr.data.logs.parts import Frame, Part, Spelling, find_files, open_files
from defcvr.data.logs.reader import Chunk, Columns, Reader
from defcvr.data.table import Codes, Floats
from defcvr.errors import DefcvrError
from defcvr.system.files import atomic

_DELIMITERS = {".csv": ",", ".tsv": "\t", ".txt": "\t"}
_PARQUET = (".parquet", ".pq")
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
    spelling = Spelling(**settings)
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


def giving_way(names: Sequence[str], reserved: Collection[str]) -> list[str]:
    """A user's column names, with `input_` before any that an output needs for itself."""

    def free(name: str) -> str:
        return free(f"input_{name}") if name in reserved or name in names else name

    return [free(name) if name in reserved else name for name in names]


@contextmanager
def writing(
    path: str | Path, inputs: Iterable[str | Path] = (), header: bool = True
) -> Iterator[Callable[[pa.RecordBatch], None]]:
    """Yields `write(batch)`. The file appears when the block ends, and never replaces an input.

    The extension picks Parquet, CSV or TSV; the last two may end in `.gz`. `inputs` are files,
    folders or globs.
    """
    path = Path(path).expanduser()
    name = path.name.lower()
    suffix = Path(name.removesuffix(".gz")).suffix
    if suffix not in _DELIMITERS and not name.endswith(_PARQUET):
        raise DefcvrError(f"{path} must end in .csv, .tsv, .csv.gz, .tsv.gz or .parquet.")
    if path.is_dir():
        raise DefcvrError(f"{path} is a folder. Name a file to write.")
    if path.exists() and any(path.samefile(f) for each in inputs for f in find_files(each)):
        raise DefcvrError(f"{path} is an input, and is not overwritten. Choose another output.")
    try:
        with atomic(path) as scratch, ExitStack() as stack:
            sink = stack.enter_context(
                pa.output_stream(str(scratch), "gzip" if name.endswith(".gz") else None, 2**20)
            )
            if suffix in _DELIMITERS:
                yield _Alike(_text_writer(sink, _DELIMITERS[suffix], header))
            else:
                yield _Alike(_parquet_writer(sink, stack))
    except OSError as error:
        raise DefcvrError(f"{path} cannot be written: {error.strerror or error}.") from None


class _Alike:
    """Gives every batch the columns of the first, as the files of a glob may differ."""

    def __init__(self, write: Callable[[pa.RecordBatch], None]) -> None:
        self._write, self._schema = write, None

    def __call__(self, batch: pa.RecordBatch) -> None:
        schema = self._schema = batch.schema if self._schema is None else self._schema
        if batch.schema != schema:
            try:
                if batch.num_columns != len(schema):
                    raise KeyError
                batch = batch.select(schema.names).cast(schema)
            except (KeyError, pa.ArrowException):
                raise DefcvrError(
                    "The input files differ in their columns or types, so they cannot be written "
                    "as one. Take them one at a time."
                ) from None
        self._write(batch)


def _measured(kind: pa.DataType) -> bool:
    return pa.types.is_floating(kind) or pa.types.is_timestamp(kind)


def _parquet_writer(sink: pa.NativeFile, stack: ExitStack) -> Callable[[pa.RecordBatch], None]:
    import pyarrow.parquet as pq

    writer = None

    def write(batch: pa.RecordBatch) -> None:
        nonlocal writer
        if writer is None:
            # Hashing measured values for a dictionary costs much and saves little.
            repeats = [field.name for field in batch.schema if not _measured(field.type)]
            writer = stack.enter_context(
                pq.ParquetWriter(sink, batch.schema, use_dictionary=repeats)
            )
        writer.write_batch(batch)

    return write


def _text_writer(sink: pa.NativeFile, delimiter: str, header: bool) -> Callable[..., None]:
    """Quotes only the cells that need it; Arrow's own writer quotes all text or none."""

    def cells(column: pa.Array) -> pa.Array:
        text = plain(column).cast(pa.string()).fill_null("")
        if not holds_any(text, f'{delimiter}"\r\n'):
            return text
        quoted = pc.binary_join_element_wise('"', pc.replace_substring(text, '"', '""'), '"', "")
        return pc.if_else(pc.match_substring_regex(text, f'[{delimiter}"\r\n]'), quoted, text)

    def write_lines(columns: list[pa.Array]) -> None:
        lines = pc.binary_join_element_wise(*map(cells, columns), delimiter)
        block = pa.ListArray.from_arrays([0, len(lines)], lines)
        sink.write(pc.binary_join(block, "\n")[0].as_buffer())
        sink.write(b"\n")

    def write(batch: pa.RecordBatch) -> None:
        nonlocal header
        if header:
            write_lines([pa.array([name]) for name in batch.schema.names])
            header = False
        try:
            if len(batch):
                write_lines(batch.columns)
        except (CellError, pa.ArrowInvalid, pa.ArrowNotImplementedError):
            raise DefcvrError(
                "A column holds lists or bytes, which CSV cannot. Write a .parquet file."
            ) from None

    return write
