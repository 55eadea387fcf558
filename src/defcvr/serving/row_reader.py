"""From one row of Python values to its codes, without the cost of making a table.

It reads only values that can mean one thing, such as a float or an ISO time. Any other row, and
every faulty one, is left to the reader of tables, which has the rules for them and the messages.
"""

import math
import re
from collections.abc import Mapping
from datetime import UTC, date, datetime, time, timedelta
from functools import lru_cache
from typing import Any

import numpy as np

from defcvr.data.encoder import CONSTANT, MISSING, UNSEEN, Categorical, Encoder, Numeric
from defcvr.data.io import cells, dates
from defcvr.data.io.inputs import FrameInput
from defcvr.data.io.reader import Reader
from defcvr.data.times import EPOCH, MINUTE, TimeAxis, from_numbers, unit

_NUMBERS = float, int, np.integer, np.floating
_WHOLE_NUMBER = re.compile(r"-?\d+", re.ASCII)
_NUMBER = re.compile(r"-?\d+(\.\d+)?", re.ASCII)
_ISO_TIME = re.compile(
    r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d(\.\d{1,6})?)?(Z|[+-]\d\d:[0-5]\d)?)?", re.ASCII
)
_UTC_EPOCH, _MICROSECOND = EPOCH.replace(tzinfo=UTC), timedelta(microseconds=1)


class RowReader:
    """The counterpart of `streams.read`, with some of the same arguments."""

    def __init__(
        self, encoder: Encoder, reader: Reader, number: str | None, click_time: str | None
    ) -> None:
        self._options = options = reader.options
        self._encoder, self._number_key, self._click_time = encoder, number, click_time
        self._inputs = [each for each in encoder.inputs if each != CONSTANT]
        self._blank = [MISSING] * len(encoder.columns)
        # Each input's position, with its codes by text, or with the columns that bin its number.
        self._texts = [
            (at, each.codes_by_text)
            for at, each in enumerate(self._inputs)
            if isinstance(each, Categorical)
        ]
        bins = [(at, each) for at, each in enumerate(encoder.columns) if isinstance(each, Numeric)]
        self._numbers = [
            (at, [(place, each.code) for place, each in bins if each.name == field.name])
            for at, field in enumerate(self._inputs)
            if isinstance(field, Numeric)
        ]
        self._number_pattern = _NUMBER if reader.expects_points else _WHOLE_NUMBER
        self._empty_words = {*cells.EMPTY_WORDS, *options.missing}
        self._empty_numbers = dates.numbers_among(options.missing)
        self._never = dates.spans_of(options.missing, options.date_format)
        self._most_count = dates.MOST_COUNTED / unit(options.time_unit or "d")
        self._keys = lru_cache(256)(self._find_keys)
        self._cycles = lru_cache(256)(self._cycle_codes)

    def read(self, row: Mapping[Any, Any]) -> tuple[list[int], float | None] | None:
        """The wide codes and the `number`; None if the row must be read as a table."""
        try:
            keys, number_key, time_key = self._keys(tuple(row.keys()))
            codes = self._blank.copy()
            for at, known in self._texts:
                cell = row[keys[at]]
                code = known.get(cell) if type(cell) is str else None
                codes[at] = known.get(cells.text_of(cell), UNSEEN) if code is None else code
            for at, bins in self._numbers:
                number = self._number(row[keys[at]])
                for place, binned in bins:
                    codes[place] = binned(number)
            for at, side in enumerate(self._encoder.attributes, len(self._encoder.inputs)):
                codes[at] = side.codes[codes[side.of]]
            if time_key is not None and (moment := self._minute(row[time_key])):
                codes[len(codes) - len(self._encoder.cycles) :] = self._cycles(*moment)
            elapsed = None if number_key is None else self._number(row[number_key])
        except (ValueError, OverflowError, cells.CellError):
            return None
        return None if elapsed is not None and elapsed < 0 else (codes, elapsed)

    def _find_keys(self, keys: tuple[Any, ...]) -> tuple[list[Any], Any, Any]:
        """Which of them are the inputs', the number's and the click time's."""
        header, by_name = FrameInput(dict.fromkeys(keys, (None,)), ""), {str(k): k for k in keys}
        clock = self._click_time or self._encoder.time_column
        if clock and not (self._click_time or "." in clock or header.has(clock)):
            clock = None  # With a dot, it may be inside another value.

        def key(name: str | None) -> Any:
            return None if name is None else by_name[header.find(name)]

        return [key(each.name) for each in self._inputs], key(self._number_key), key(clock)

    def _number(self, cell: Any) -> float:
        """NaN if it is empty."""
        if isinstance(cell, str):
            if cell in self._empty_words:
                return math.nan
            if not self._number_pattern.fullmatch(cell):
                raise ValueError
        elif not isinstance(cell, _NUMBERS):
            if cell is None:
                return math.nan
            raise ValueError
        elif cell in self._empty_numbers and cells.text_of(cell) in self._empty_words:
            return math.nan
        if math.isinf(number := float(cell)):
            raise ValueError
        return number

    def _minute(self, cell: Any) -> tuple[int, bool] | None:
        """The minute since 1970, and whether it is on the log's axis already; None if empty."""
        options = self._options
        if cell is None or (cell in self._empty_words if isinstance(cell, str) else _is_nan(cell)):
            return None
        if isinstance(cell, str) and not (options.time_unit or options.date_format):
            cell = datetime.fromisoformat(cell) if _ISO_TIME.fullmatch(cell) else cell
        if isinstance(cell, date):
            stamp = cell if isinstance(cell, datetime) else datetime.combine(cell, time())
            on_axis = stamp.tzinfo is not None
            micros = (stamp - (_UTC_EPOCH if on_axis else EPOCH)) // _MICROSECOND
        elif options.time_unit and self._is_count(number := self._number(cell)):
            micros, on_axis = int(from_numbers(number, options.time_unit)), True
        else:
            raise ValueError
        if not 0 <= micros < dates.LAST or any(micros in span for span in self._never):
            raise ValueError
        return micros // MINUTE, on_axis

    def _is_count(self, number: float) -> bool:
        return number not in self._empty_numbers and abs(number) < self._most_count

    def _cycle_codes(self, minute: int, on_axis: bool) -> list[int]:
        moment, zone = np.array([minute * MINUTE]), self._options.timezone
        if not on_axis:
            moment = TimeAxis(zone).moments(moment)
        wall = TimeAxis(self._encoder.zone or zone).local(moment).item()
        return [cycle.code(wall) for cycle in self._encoder.cycles]


def _is_nan(cell: Any) -> bool:
    return isinstance(cell, float | datetime) and cell != cell
