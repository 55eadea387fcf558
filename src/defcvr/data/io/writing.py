"""Writes tables as CSV, TSV or Parquet, a batch at a time."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from defcvr.data.io.cells import CellError, holds_any, plain
from defcvr.data.io.inputs import find_files
from defcvr.errors import DefcvrError
from defcvr.system.files import atomic

_DELIMITERS = {".csv": ",", ".tsv": "\t", ".txt": "\t"}
_PARQUET = (".parquet", ".pq")


def without_clashes(names: Sequence[str], reserved: Collection[str]) -> list[str]:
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
