"""Finds cells that a stray quotation mark has run together with the rows below it.

Two stray marks in one column are valid CSV, so the parser cannot tell. The cell's text can: one
of its lines ends as a row does, and the next begins as one.
"""

import re

import pyarrow as pa
import pyarrow.compute as pc

from defcvr.data.io.cells import EMPTY_WORDS, holds_any

_REACH = 100
"""The cells compared on each side of a line break. More would add no evidence."""
_LEAST_FIGURES = len("2024-03-01")
"""With fewer characters than one date has, a column may be free of words by chance."""


def swallowing_cell(rows: pa.RecordBatch, delimiter: str) -> tuple[int, int] | None:
    """The row and the column of the first cell that holds the end of its row and further rows."""
    found = []
    for at, column in enumerate(rows.columns):
        if not holds_any(column, "\r\n"):
            continue
        if pc.max(pc.count_substring(column, delimiter)).as_py() < rows.num_columns - 1:
            continue
        cells = _cell_patterns(rows, delimiter)
        end = "".join(f"[{delimiter}]{cell}" for cell in cells[at + 1 :][-_REACH:])
        start = "".join(f"{cell}[{delimiter}]" for cell in cells[:at][:_REACH])
        row = pc.index(pc.match_substring_regex(column, rf"{end}[\r\n]\s*{start}"), True).as_py()
        if row >= 0:
            found.append((row, at))
    return min(found, default=None)


def _cell_patterns(rows: pa.RecordBatch, delimiter: str) -> list[str]:
    """What a cell of each column looks like, as far as that tells a row from a line of prose.

    The fullest column of times or numbers holds no words. The others may hold anything.
    """
    characters = r"\d .,:/+\-TZe".replace(delimiter, "")
    figures = f"(?:[{characters}]*|{'|'.join(map(re.escape, EMPTY_WORDS))})"
    sizes = {
        at: pc.sum(pc.binary_length(column)).as_py()
        for at, column in enumerate(rows.columns)
        if pc.all(pc.match_substring_regex(column, f"^{figures}$")).as_py()
    }
    cells = [rf"[^{delimiter}\r\n]*"] * rows.num_columns
    if max(sizes.values(), default=0) >= _LEAST_FIGURES:
        cells[max(sizes, key=sizes.__getitem__)] = figures
    return cells
