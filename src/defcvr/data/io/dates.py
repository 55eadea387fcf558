"""From cells of any type to moments in time."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from defcvr.data.io.cells import CellError, require, try_cast
from defcvr.data.times import EPOCH, HOUR, MINUTE, NEVER, SECOND, Micros

_STAMP = (
    r"(?is)^(?P<date>.*?)(?:(?:T|,?\s+(?:at\s+)?)(?P<hour>\d\d?):(?P<minute>\d\d)"
    r"(?::(?P<second>\d\d)(?:[.,](?P<fraction>\d{1,6})\d*)?)?[\s\x{202f}]*(?:(?P<half>[ap])\.?m\.?)?"
    r"\s*(?P<zone>Z|UTC|GMT)?(?:(?P<sign>[+-])(?P<zone_hour>\d\d):?(?P<zone_minute>\d\d)?)?)?$"
)
_CLEAR = ("%Y %m %d", "%d %b %Y", "%b %d %Y", "%Y %b %d", "%d %b %y", "%b %d %y")
_ORDERS = ("%d %m %Y", "%m %d %Y", "%y %m %d")
"""The ways to read three numbers of which the first is not a full year."""
_LAST = (datetime(2200, 1, 1) - EPOCH) // timedelta(microseconds=1)
_UNREADABLE = (
    "is not a date or time. Mend it, or set dataset.date_format (such as %d/%m/%Y), "
    "dataset.time_unit (for numbers) or dataset.missing (if it stands for no value)."
)

Orders = Callable[[str], list[str]]
"""Gives the orders of day, month and year in which an all-number date may be meant."""


def as_time(column: pa.Array, date_format: str | None, orders: Orders) -> tuple[Micros, np.ndarray]:
    """Microseconds since 1970 (NEVER where empty) from a `filled` column, and which have a zone."""
    if not (pa.types.is_timestamp(column.type) or pa.types.is_date(column.type)):
        column = column.cast(pa.string())
        if date_format is None:
            for zone in (None, "UTC"):
                if (stamps := try_cast(column, pa.timestamp("us", zone))) is not None:
                    column = stamps
                    break
    if pa.types.is_string(column.type):
        micros, zoned = _spelled_time(column, date_format, orders)
    else:
        zone = getattr(column.type, "tz", None)
        stamps = column.cast(pa.timestamp("us", zone), safe=False).cast(pa.int64())
        micros, zoned = np.asarray(stamps.fill_null(NEVER)), np.full(len(column), bool(zone))
    require(
        (micros < _LAST) | (micros == NEVER),
        "is too far in the future. If it stands for no value, list it in dataset.missing.",
    )
    return micros, zoned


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
        dates = pc.extract_regex(column.drop_null(), _STAMP).field("date").unique()
        numbers = pc.match_substring_regex(dates, r"^\d\d?\D+\d\d?\D+\d{2,4}$")
        for text in dates.filter(numbers).to_pylist():
            if fit := [order for order in _ORDERS if _in_order(text, order)]:
                orders = [order for order in orders if order in fit]
    return orders
