"""From cells of any type to text and to numbers, alike for every kind of file and frame."""

import unicodedata
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

EMPTY_WORDS = ("", "NA", "NaN", "nan", "NaT", "NULL", "null", "None", "<NA>", r"\N")
"""What other programs write for a missing number or time. As categories, these are text."""
_TRUTHS = ("True", "TRUE", "False", "FALSE")
_MOST_EXACT = 2**53
"""Up to here, a float holds every whole number."""
_FLAGS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}
_NUMBER = {
    mark: rf"^[+\-−]?(?:\d*|[1-9]\d{{0,2}}(?:[{group} '\x{{a0}}\x{{202f}}]\d{{3}})+)"  # noqa: RUF001
    rf"(?:[{mark}]\d*)?(?:[eE][+-]?\d+)?$"
    for mark, group in (".,", ",.")
}
"""The numbers that can be written with each decimal mark."""


class CellError(Exception):
    """The cell at `index` (None: the whole column) cannot be read. `reason` follows its value."""

    def __init__(self, index: int | None, reason: str) -> None:
        self.index, self.reason = index, reason


def require(good: pa.Array | np.ndarray, reason: str) -> None:
    """Refuses the first cell that is not `good`. Null counts as good."""
    flags = np.asarray(good.fill_null(True) if isinstance(good, pa.Array) else good)
    if not flags.all():
        raise CellError(int(flags.argmin()), reason)


def plain(column: pa.Array) -> pa.Array:
    """The column without dictionary encoding, and with one type for all kinds of text."""
    if pa.types.is_dictionary(column.type):
        return plain(column.dictionary).take(column.indices)
    if isinstance(column.type, pa.UuidType):
        return _uuid_text(column.storage)
    if isinstance(column.type, pa.BaseExtensionType):
        return pa.array([None if v is None else str(v) for v in column.to_pylist()], pa.string())
    if pa.types.is_struct(column.type):
        fields = ", ".join(f".{field.name}" for field in column.type)
        raise CellError(None, f"holds fields, not single values. Add one to its name: {fields}.")
    if pa.types.is_nested(column.type):
        raise CellError(None, f"holds {column.type}, not single values.")
    if "binary" in str(column.type):
        return _binary_text(column.cast(pa.binary()))
    if any(word in str(column.type) for word in ("string", "null")):
        return column.cast(pa.string())
    return column


def _binary_text(column: pa.Array) -> pa.Array:
    """Values of 16 bytes are UUIDs, unless every one is printable text."""
    text = try_cast(column, pa.string())
    if pc.all(pc.equal(pc.binary_length(column), 16)).as_py() and (
        text is None or pc.any(pc.match_substring_regex(text, r"\p{Cc}")).as_py()
    ):
        return _uuid_text(column)
    if text is None:
        raise CellError(None, "holds bytes that are neither UTF-8 nor UUIDs. Store it as text.")
    return text


def _uuid_text(column: pa.Array) -> pa.Array:
    """As in 123e4567-e89b-12d3-a456-426614174000."""
    values = column.cast(pa.binary(16)).fill_null(bytes(16))
    raw = values.buffers()[1].slice(16 * values.offset, 16 * len(values))
    digits = np.frombuffer(raw.to_pybytes().hex().encode(), np.uint8).reshape(-1, 32)
    dashed = np.insert(digits, [8, 12, 16, 20], ord("-"), axis=1)
    text = pa.Array.from_buffers(pa.binary(36), len(values), [None, pa.py_buffer(dashed.ravel())])
    return _null_where(column.is_null(), text.cast(pa.string()))


def is_empty(column: pa.Array) -> np.ndarray:
    empty = pc.equal(column, "") if pa.types.is_string(column.type) else column.is_null()
    return np.asarray(empty.fill_null(True))


def _null_where(mask: pa.Array, column: pa.Array) -> pa.Array:
    return pc.if_else(mask, None, column) if pc.any(mask).as_py() else column


def holds_any(text: pa.Array, characters: str) -> bool:
    """Quickly rules out that any cell holds one of these characters; True may be a false alarm."""
    data = _bytes(text)
    return any(character.encode() in data for character in characters)


def _bytes(text: pa.Array) -> bytes:
    return (text.buffers()[2] or pa.py_buffer(b"")).to_pybytes()


def as_text(column: pa.Array) -> pa.DictionaryArray:
    """Categories as dictionary-encoded text, null where empty.

    A value reads the same whichever type a program has stored it in: 7, 7.0, "7" and "7.0" are all
    "7", while "007" and "NA" stay as they are.
    """
    coded = column if pa.types.is_dictionary(column.type) else plain(column).dictionary_encode()
    values = plain(coded.dictionary)
    if pa.types.is_floating(values.type):
        values = _float_text(values)
    elif pa.types.is_integer(values.type):
        values = values.cast(pa.string())
    elif pa.types.is_timestamp(values.type):
        values = pc.replace_substring_regex(values.cast(pa.string()), r"( 00:00:00)?(\.0+)?$", "")
    else:
        values = _tidy(values.cast(pa.string()))
    if values.equals(coded.dictionary) and coded.type.index_type == pa.int32():
        return pa.DictionaryArray.from_arrays(coded.indices, values, safe=False)
    merged = values.dictionary_encode()
    return pa.DictionaryArray.from_arrays(merged.indices.take(coded.indices), merged.dictionary)


def text_of(cell: Any) -> str | None:
    """`as_text` of one number, truth value or text. It raises a ValueError for other types."""
    if isinstance(cell, str):
        is_tidy = cell == cell.strip() and not cell.endswith(".0") and cell not in _TRUTHS
        if is_tidy and unicodedata.is_normalized("NFC", cell):
            return cell or None
    elif type(cell) is int or isinstance(cell, np.integer):
        return str(cell)
    elif cell is None or (isinstance(cell, float) and cell != cell):
        return None
    elif isinstance(cell, float) and cell.is_integer() and abs(cell) <= _MOST_EXACT:
        return str(int(cell))
    elif not isinstance(cell, bool | float | np.bool_):
        raise ValueError
    return _text_by_arrow(cell)


@lru_cache(4096, typed=True)
def _text_by_arrow(cell: Any) -> str | None:
    return as_text(pa.array([cell]))[0].as_py()


def _tidy(values: pa.Array) -> pa.Array:
    values = pc.utf8_trim_whitespace(values)
    if not _bytes(values).isascii():
        composed = [text and unicodedata.normalize("NFC", text) for text in values.to_pylist()]
        values = pa.array(composed, pa.string())
    if holds_any(values, "."):
        values = pc.replace_substring_regex(values, r"^(0|-?[1-9]\d*)\.0$", r"\1")
    truths = pc.is_in(values, pa.array(_TRUTHS))
    if pc.any(truths).as_py():
        values = pc.if_else(truths, pc.ascii_lower(values), values)
    return _null_where(pc.equal(values, ""), values)


def _float_text(values: pa.Array) -> pa.Array:
    numbers = np.asarray(values.cast(pa.float64()))
    if (np.abs(numbers) > _MOST_EXACT).any():
        raise CellError(
            None,
            "holds ids as floats that are too large to be exact. Store it as text or integers.",
        )
    whole = pa.array(np.nan_to_num(numbers).astype(np.int64)).cast(pa.string())
    text = pc.if_else(numbers == np.floor(numbers), whole, values.cast(pa.string()))
    return _null_where(pa.array(np.isnan(numbers)), text)


def as_flag(column: pa.Array) -> pa.Array:
    words = pc.ascii_lower(plain(as_text(column)))
    position = pc.index_in(words, pa.array(list(_FLAGS)))
    require(position.is_valid(), "is neither 0 nor 1.")
    return pa.array(list(_FLAGS.values())).take(position)


def filled(column: pa.Array, missing: Sequence[str]) -> pa.Array:
    """A column of numbers or times, trimmed, and null wherever it says that there is no value."""
    column = without_offset(plain(column))
    if pa.types.is_string(column.type):
        # Most columns hold only digits and signs, which their bytes show ten times faster.
        data = _bytes(column)
        if np.frombuffer(data, np.int8).min(initial=127) <= ord(" "):  # Beyond ASCII is below 0.
            column = pc.utf8_trim_whitespace(column)
        words = [word for word in (*EMPTY_WORDS, *missing) if word[:1].encode() in data]
        empty = pc.is_in(column, pa.array(words)) if any(words) else pc.equal(column, "")
        return _null_where(empty, column)
    spelled = column
    if pa.types.is_floating(column.type):
        column = spelled = _null_where(pc.is_nan(column), column)
        if missing:  # `as_text` would refuse a huge number as an inexact id.
            size = pc.abs(column.cast(pa.float64()))
            spelled = _null_where(pc.greater(size, float(_MOST_EXACT)), column)
    if missing:
        column = _null_where(pc.is_in(plain(as_text(spelled)), pa.array(missing)), column)
    return column


def without_offset(column: pa.Array) -> pa.Array:
    """Times in a zone such as +02:00, which older versions of Arrow cannot spell, in UTC."""
    if pa.types.is_timestamp(column.type) and (column.type.tz or "").startswith(("+", "-")):
        return column.cast(pa.timestamp(column.type.unit, "UTC"))
    return column


def try_cast(column: pa.Array, target: pa.DataType) -> pa.Array | None:
    try:
        column[:100].cast(target)  # Arrow is slow to fail on a long column.
        return column.cast(target)
    except pa.ArrowInvalid:
        return None


def as_number(column: pa.Array, decimal: Callable[[pa.Array], str]) -> pa.Array:
    """Finite float64 numbers from a `filled` column. `decimal(column)` gives its decimal mark."""
    if pa.types.is_temporal(column.type):
        raise CellError(None, "holds times, not numbers.")
    if not pa.types.is_string(column.type):
        numbers = column.cast(pa.float64(), safe=False)
    else:
        mark = decimal(column) if holds_any(column, ".,") else "."
        numbers = try_cast(column, pa.float64()) if mark == "." else None
        if numbers is None:
            numbers = _spelled_number(column, mark)
    require(pc.is_finite(numbers), "is not a finite number. Mend it, or leave the cell empty.")
    return numbers


def _spelled_number(column: pa.Array, mark: str) -> pa.Array:
    column = pc.replace_substring_regex(column, "(?i)^true$", "1")
    column = pc.replace_substring_regex(column, "(?i)^false$", "0")
    fits = pc.match_substring_regex(column, _NUMBER[mark])
    require(
        pc.and_(fits, pc.match_substring_regex(column, r"^[^eE]*\d")),
        "is not a number. Mend it, or list it in dataset.missing if it stands for no value.",
    )
    digits = pc.replace_substring(column, "\u2212", "-")
    digits = pc.replace_substring_regex(digits, rf"[^\deE+\-{mark}]", "")
    return pc.replace_substring(digits, ",", ".").cast(pa.float64())


def _readable(column: pa.Array) -> tuple[pa.Array, pa.Array]:
    """Which cells are numbers with a decimal point, and which with a decimal comma."""
    point, comma = (pc.match_substring_regex(column, _NUMBER[mark]) for mark in ".,")
    return point, comma


def decimal_mark(column: pa.Array) -> str | None:
    """The decimal mark shown by the first cell of text that can be read in one way only."""
    if holds_any(column, ".,"):
        for cells in (column[:1000], column[1000:]):  # The first few nearly always show it.
            point, comma = _readable(cells)
            if (first := pc.index(pc.xor(point, comma), True).as_py()) >= 0:
                return "." if point[first].as_py() else ","
    return None


def refuse_ambiguous(column: pa.Array, separator: str, reason: str) -> None:
    """Refuses the first cell in which `separator` may mark decimals or thousands, as in 1.234."""
    if holds_any(column, separator):
        ambiguous = pc.and_(pc.and_(*_readable(column)), pc.match_substring(column, separator))
        require(pc.invert(ambiguous), reason)
