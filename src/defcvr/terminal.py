"""Text that is safe to show. A cell, a column's name or a file's name may hold anything."""

import re

_BREAK = re.compile(r"[\t\n\r\u2028\u2029]")
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ufffe\uffff]")
"""What a terminal takes for a command, what reorders the text around it, and what XML forbids."""


def one_line(text: str) -> str:
    r"""Line breaks and tabs become spaces, and other control characters escapes such as `\x1b`."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], _BREAK.sub(" ", text))


def safe_lines(text: str) -> str:
    """For text that is meant to have several lines."""
    return "\n".join(map(one_line, text.split("\n")))


def say(*lines: str) -> None:
    """The one way in which the package prints."""
    for line in lines:
        print(one_line(line), flush=True)  # noqa: T201
