"""From cells of any type to moments in time."""

import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from defcvr.data.io.cells import CellError, filled, require, try_cast
from defcvr.data.times import (
    DAY,
    EPOCH,
    HOUR,
    MINUTE,
    NEVER,
    SECOND,
    SERIAL_EPOCH,
    Micros,
    from_numbers,
    unit,
)

_STAMP = (
    r"(?is)^(?P<date>.*?)(?:(?:T|,?\s+(?:at\s+)?)(?P<hour>\d\d?):(?P<minute>\d\d)"
    r"(?::(?P<second>\d\d)(?:[.,](?P<fraction>\d{1,6})\d*)?)?[\s\x{202f}]*(?:(?P<half>[ap])\.?m\.?)?"
    r"\s*(?P<zone>Z|UTC|GMT)?(?:(?P<sign>[+-])(?P<zone_hour>\d\d):?(?P<zone_minute>\d\d)?)?)?$"
)
_CLEAR = ("%Y %m %d", "%d %b %Y", "%b %d %Y", "%Y %b %d", "%d %b %y", "%b %d %y")
_ORDERS = ("%d %m %Y", "%m %d %Y", "%y %m %d")
"""The ways to read three numbers of which the first is not a full year."""
_DELAY = (
    r"^(?:(?P<day>-?\d{1,5}) days?,? ?\+?)?"
    r"(?:(?P<hour>\d{1,6}):(?P<minute>\d\d):(?P<second>\d\d(?:\.\d+)?))?$"
)
"""As pandas, Python and PostgreSQL write a length of time."""
_SERIAL = r"^\d{5,7}([.,]\d+)?$"
"""A spreadsheet's count of days."""
_SERIAL_NEVERS = SERIAL_EPOCH, 2_958_465
"""1970-01-01 and 9999-12-31."""
_SERIALS = 32_874, 73_416
"""1990 to 2100. Other numbers more likely count something else, and need `time_unit`."""
_REAL = 365 * DAY, 129 * 365 * DAY
"""From 1971 to the end of 2098. Dates outside are placeholders, which a zone may have shifted."""
LAST = (datetime(2200, 1, 1) - EPOCH) // timedelta(microseconds=1)
MOST_COUNTED = 200 * 365 * DAY
_UNREADABLE = (
    "is not a date or time. Mend it, or set dataset.date_format (such as %d/%m/%Y), "
    "dataset.time_unit (for numbers) or dataset.missing (if it stands for no value)."
)

Orders = Callable[[str], list[str]]
"""Gives the orders of day, month and year in which an all-number date may be meant."""


def as_time(
    column: pa.Array, date_format: str | None, orders: Orders, missing: Sequence[str] = ()
) -> tuple[Micros, np.ndarray]:
    """Microseconds since 1970 (NEVER where empty) from a `filled` column, and which have a zone."""
    if not (pa.types.is_timestamp(column.type) or pa.types.is_date(column.type)):
        column = column.cast(pa.string())
        if date_format is None:
            for zone in (None, "UTC"):
                if (stamps := try_cast(column, pa.timestamp("us", zone))) is not None:
                    column = stamps
                    break
    if pa.types.is_string(column.type):
        # Text is slow to read, and many cells are alike: empty, or of the same minute or day.
        coded = column.dictionary_encode(null_encoding="encode")
        which = np.asarray(coded.indices)
        try:
            micros, zoned = _text_time(coded.dictionary, date_format, orders, missing)
        except CellError as error:
            raise CellError(int((which == error.index).argmax()), error.reason) from None
        micros, zoned = micros[which], zoned[which]
    else:
        zone = getattr(column.type, "tz", None)
        stamps = column.cast(pa.timestamp("us", zone), safe=False).cast(pa.int64())
        micros, zoned = np.asarray(stamps.fill_null(NEVER)), np.full(len(column), bool(zone))
    if missing:
        micros = np.where(_means_never(micros, missing, date_format), NEVER, micros)
    if (far := (micros >= LAST) & (micros != NEVER)).any():
        day = np.datetime64(int(micros[far.argmax()]), "us").astype("datetime64[D]")
        require(~far, f"is too far in the future. If it means never, set dataset.missing=[{day}].")
    return micros, zoned


def _text_time(
    column: pa.Array, date_format: str | None, orders: Orders, missing: Sequence[str]
) -> tuple[Micros, np.ndarray]:
    """`as_time`, for text that is not all in ISO's form."""
    # A column of whole numbers with gaps, such as 20240313, is often saved as floats.
    column = filled(pc.replace_substring_regex(column, r"^(-?\d+)[.,]0+$", r"\1"), missing)
    days = _serial_days(column, date_format)
    micros, zoned = _spelled_time(pc.if_else(np.isnan(days), column, None), date_format, orders)
    # A fraction of a day is written with too few digits for less than a second.
    seconds = np.rint((days - SERIAL_EPOCH) * (DAY / SECOND))
    return np.where(np.isnan(days), micros, from_numbers(seconds, "s")), zoned


def counted_time(numbers: np.ndarray, time_unit: str, missing: Sequence[str], name: str) -> Micros:
    """Microseconds from numbers in `time_unit`, which is the setting `name`; NEVER where empty."""
    for empty in numbers_among(missing):
        numbers = np.where(numbers == empty, np.nan, numbers)
    micros = numbers * unit(time_unit)
    if name == "time_unit":
        numbers = np.where(_means_never(micros, missing, None), np.nan, numbers)
    require(
        np.isnan(numbers) | (np.abs(micros) <= MOST_COUNTED),
        f"is over 200 years in dataset.{name}={time_unit}. Check the unit, or list the number in "
        "dataset.missing if it means never.",
    )
    return from_numbers(numbers, time_unit)


def numbers_among(words: Sequence[str]) -> set[float]:
    numbers = set()
    for word in words:
        with suppress(ValueError):
            numbers.add(float(word))
    return numbers


def spelled_delay(column: pa.Array) -> Micros | None:
    """Microseconds from a `filled` column such as `2 days 04:30:00`; None if it holds numbers."""
    empty = np.asarray(column.is_null())
    if empty.all():
        return np.full(len(column), NEVER)
    if not pa.types.is_string(column.type):
        return None
    parts = pc.extract_regex(column, _DELAY)
    if parts.null_count == len(parts):
        return None
    require(empty | np.asarray(parts.is_valid()), "is not a length of time, as other cells are.")
    seconds = np.zeros(len(column))
    for name, length in ("day", DAY), ("hour", HOUR), ("minute", MINUTE), ("second", SECOND):
        numbers = pc.utf8_lpad(parts.field(name), 1, "0").cast(pa.float64())
        seconds += np.asarray(numbers) * (length / SECOND)
    return from_numbers(np.where(empty, np.nan, seconds), "s")


def _means_never(micros: np.ndarray, missing: Sequence[str], date_format: str | None) -> np.ndarray:
    found = np.zeros(len(micros), bool)
    for span in spans_of(missing, date_format):
        found |= (micros >= span.start) & (micros < span.stop)
    return found


def spans_of(missing: Sequence[str], date_format: str | None) -> list[range]:
    """The moments that `missing` words name. One that cannot be real covers its day in any zone."""
    spans = []
    for word in filter(None, missing):
        with suppress(CellError):
            [start], _ = _spelled_time(pa.array([word]), date_format, lambda _: list(_ORDERS))
            stop = start + 1
            if not _REAL[0] <= start < _REAL[1]:
                start, stop = start // DAY * DAY - 14 * HOUR, start // DAY * DAY + DAY + 14 * HOUR
            spans.append(range(start, stop))
    return spans


def _serial_days(column: pa.Array, date_format: str | None) -> np.ndarray:
    """The cells of text that are a spreadsheet's dates, as numbers; NaN for the others."""
    if re.fullmatch(r"(%\w)+", date_format or ""):  # Its dates are digits alone, too.
        return np.full(len(column), np.nan)
    numbers = pc.if_else(pc.match_substring_regex(column, _SERIAL), column, None)
    days = np.asarray(pc.replace_substring(numbers, ",", ".").cast(pa.float64()))
    is_date = (days >= _SERIALS[0]) & (days < _SERIALS[1])
    return np.where(is_date | np.isin(np.floor(days), _SERIAL_NEVERS), days, np.nan)


def _spelled_time(
    column: pa.Array, date_format: str | None, orders: Orders
) -> tuple[Micros, np.ndarray]:
    """Dates are few, so Python reads the distinct ones; the time of day is read in bulk."""
    parts = pc.extract_regex(column.fill_null(""), _STAMP)

    def digits(name: str, width: int = 1) -> np.ndarray:
        return np.asarray(pc.utf8_rpad(parts.field(name), width, "0").cast(pa.int64()))

    def says(name: str, *words: str) -> np.ndarray:
        return np.asarray(pc.is_in(parts.field(name), pa.array(words)))

    dates = parts.field("date").dictionary_encode()
    which, days, zoned = np.asarray(dates.indices), [], []
    for number, text in enumerate(dates.dictionary.to_pylist()):
        found = _readings(text, date_format, orders) if text else {EPOCH}
        if len(found) != 1:
            unclear = "may have the day or the month first. Set dataset.date_format (such as "
            reason = unclear + "%d/%m/%Y or %m/%d/%Y)." if found else _UNREADABLE
            raise CellError(int((which == number).argmax()), reason)
        [day] = found
        days.append((day - EPOCH.replace(tzinfo=day.tzinfo and UTC)) // timedelta(microseconds=1))
        zoned.append(day.tzinfo is not None)

    hour, minute, second = digits("hour"), digits("minute"), digits("second")
    require((hour <= 24) & (minute < 60) & (second <= 60), _UNREADABLE)
    hour = np.where(says("half", ""), hour, hour % 12 + 12 * says("half", "p", "P"))
    offset = digits("zone_hour") * HOUR + digits("zone_minute") * MINUTE
    micros = np.array(days, np.int64)[which] + np.where(says("sign", "-"), offset, -offset)
    micros += hour * HOUR + minute * MINUTE + second * SECOND + digits("fraction", 6)
    micros[np.asarray(column.is_null())] = NEVER
    return micros, np.array(zoned, bool)[which] | ~(says("zone", "") & says("sign", ""))


def _readings(text: str, date_format: str | None, orders: Orders) -> set[datetime]:
    """The dates that `text` may mean."""
    if date_format:
        date_only = re.split(r"[T,\s]*%[HI]", date_format)[0]
        if found := _parse(text, date_format) or _parse(text, date_only):
            return {found}
    words = _words(text)
    for pattern in _CLEAR:
        if found := _parse(words, pattern):
            return {found}
    if date_format or not any(_in_order(text, order) for order in _ORDERS):
        return set()
    # Where no order fits the whole file, even a date that is clear by itself is in doubt.
    days = {day for order in orders(text) if (day := _in_order(text, order))}
    return days or {EPOCH, datetime.max}


def _words(text: str) -> str:
    text = re.sub(r"^(\d{4})(\d\d)(\d\d)$", r"\1 \2 \3", text.lower())
    text = re.sub(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*|(?<=\d)(st|nd|rd|th)\b", "", text)
    text = re.sub(r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*", r" \1 ", text)
    return re.sub(r"[-/.,\s]+", " ", text).strip()


def _in_order(text: str, order: str) -> datetime | None:
    if order.startswith("%y") and "-" not in text:
        return None
    return _parse(_words(text), order) or _parse(_words(text), order.replace("%Y", "%y"))


def _parse(text: str, pattern: str) -> datetime | None:
    with suppress(ValueError, re.error):
        return datetime.strptime(text, pattern)
    return None


def fitting_orders(columns: Iterable[pa.Array]) -> list[str]:
    """The orders of day, month and year that can read every all-number date in these cells."""
    orders = list(_ORDERS)
    for column in columns:
        dates = pc.extract_regex(column.drop_null().unique(), _STAMP).field("date").unique()
        numbers = pc.match_substring_regex(dates, r"^\d\d?\D+\d\d?\D+\d{2,4}$")
        for text in dates.filter(numbers).to_pylist():
            if fit := [order for order in _ORDERS if _in_order(text, order)]:
                orders = [order for order in orders if order in fit]
    return orders
