"""The errors that a user can mend."""

from collections.abc import Iterable
from difflib import get_close_matches

from defcvr.terminal import one_line


class DefcvrError(ValueError):
    """Bad input or settings. The message names the cause and the remedy, on one line."""

    def __init__(self, message: str = "") -> None:
        super().__init__(one_line(message))


class NotApplicableError(DefcvrError):
    """The method needs something that this data set does not have."""


def suggest(word: str, options: Iterable[str]) -> str:
    """The end of a message about a mistyped name: the closest option, or else all of them."""
    known = sorted(options)
    close = get_close_matches(word, known, n=1)
    return f"Did you mean '{close[0]}'?" if close else f"Choose from: {', '.join(known)}."


def counted(count: int, noun: str) -> str:
    """`1 row` or `1,200 rows`, for messages."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
