"""Keeps a user's text as text in each output format."""

import re
import unicodedata

from defcvr.terminal import one_line

_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
# An underscore between two letters or digits never starts emphasis.
_MARKDOWN = re.compile(r"^[#+-](?=[ #-])|[\\`*\[\]|$~]|(?<![^\W_])_|_(?![^\W_])")

_LATEX = {
    **{char: "\\" + char for char in "&%$#_{}"},
    # At the start of a row these would be read as options of the line break before it.
    **{char: "{" + char + "}" for char in "[]*"},
    **{char: char for char in "ßæÆœŒøØłŁ÷°µ·§©®€£¥…–—‘’“”¡¿"},  # noqa: RUF001
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    '"': r"\texttt{\char34}",
    "±": r"$\pm$",
    "×": r"$\times$",  # noqa: RUF001
    "†": r"$\dagger$",
    "‡": r"$\ddagger$",
    "↑": r"$\uparrow$",
    "↓": r"$\downarrow$",
    "→": r"$\to$",
    "≤": r"$\le$",
    "≥": r"$\ge$",
}
_LATEX_ACCENTS = dict(
    zip(
        "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0323\u0327",
        "`'^~=u.\"rHvdc",
        strict=True,
    )
)


def markdown(text: str) -> str:
    text = _MARKDOWN.sub(r"\\\g<0>", one_line(text))
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def latex(text: str) -> str:
    """Compiles under any engine with no package. pdfLaTeX shows foreign scripts as `[U+4E2D]`."""
    escaped = "".join(map(_latex_char, unicodedata.normalize("NFC", one_line(text))))
    return re.sub(r"([-',])(?=\1)", r"\1{}", escaped)  # Pairs of these would join into one sign.


def _latex_char(char: str) -> str:
    if char in _LATEX or char.isascii():
        return _LATEX.get(char, char)
    base, *accents = list(unicodedata.normalize("NFD", char))
    if base.isascii() and base.isalpha() and len(accents) == 1 and accents[0] in _LATEX_ACCENTS:
        return f"\\{_LATEX_ACCENTS[accents[0]]}{{{base}}}"
    return rf"{{\ifdefined\Umathcode {char}\else[U+{ord(char):04X}]\fi}}"


def csv(text: str) -> str:
    """Quoted if need be. An apostrophe goes before what a spreadsheet would run as a formula."""
    formula = text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r"))
    if formula and not _NUMBER.fullmatch(text):
        text = "'" + text
    return '"' + text.replace('"', '""') + '"' if re.search(r'[,"\r\n]', text) else text


def plot_label(text: str, width: int = 60) -> str:
    """For matplotlib, which would read `$x$` as mathematics. Longer text than `width` is cut."""
    text = one_line(text)
    return (text if len(text) <= width else text[: width - 1] + "…").replace("$", r"\$")
