"""One table, rendered as terminal text, Markdown, LaTeX, HTML or CSV."""

import html
import math
import re
import textwrap
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from statistics import fmean, stdev
from typing import Any, Self

from rich.cells import cell_len

from defcvr.reports import escape
from defcvr.terminal import one_line

_LATEX = r"""\begin{table}[htbp]
\centering
%(caption)s\smallskip\sbox0{\small%%
\begin{tabular}{%(alignment)s}
\toprule
%(rows)s
\bottomrule
\end{tabular}}%%
\ifdefined\resizebox\ifdim\wd0>\linewidth\sbox0{\resizebox{\linewidth}{!}{\usebox0}}\fi\fi\usebox0
\end{table}
"""

_DAY = re.compile(r"\d{4}-\d\d-\d\d")
"""A browser would break it at a hyphen."""


@dataclass(frozen=True)
class Estimate:
    """A number with its error or interval. CSV holds the bare value.

    Attributes:
        mark: A sign after the number, such as a dagger, that the table's note explains.
    """

    value: float
    error: float | None = None
    interval: tuple[float, float] | None = None
    mark: str = ""
    bold: bool = False

    @classmethod
    def mean_of(cls, values: Sequence[float]) -> Self:
        """The mean and its standard error, which one value does not have."""
        count = len(values)
        return cls(fmean(values), stdev(values) / math.sqrt(count) if count > 1 else None)


def keys_of(mappings: Iterable[Iterable[str]]) -> list[str]:
    """Each key once, in the order in which they are first seen."""
    return list(dict.fromkeys(key for mapping in mappings for key in mapping))


def is_number(value: Any) -> bool:
    return isinstance(value, Real | Estimate) and not isinstance(value, bool)


def show(value: Any, spec: str = "") -> str:
    """A cell as text, without its mark. `spec` formats numbers, as `.1%`; None and NaN are ''."""
    if isinstance(value, Estimate):
        shown = show(value.value, spec)
        if shown and (error := show(value.error, spec)):
            shown += f" ± {error}"
        if shown and value.interval:
            shown += f" [{show(value.interval[0], spec)}, {show(value.interval[1], spec)}]"
        return shown
    if isinstance(value, bool):
        return str(value).lower()
    if not is_number(value):
        return "" if value is None else str(value)
    if isinstance(value, Integral):
        return format(value, spec or ",")
    if math.isnan(value):
        return ""
    return format(value, spec or (",.0f" if abs(value) >= 1e4 else ".4g"))


@dataclass(frozen=True)
class ReportTable:
    """Rows of text, numbers, dates, `Estimate`s or None. All text is escaped on output.

    Attributes:
        caption: Stands above the table.
        note: Stands below it.
        formats: Format specifications for the numbers in named columns, such as `.3f` or `.1%`.
        breaks: Rows above which a rule is drawn.
    """

    columns: Sequence[str]
    rows: Sequence[Sequence[Any]]
    caption: str = ""
    note: str = ""
    formats: Mapping[str, str] = field(default_factory=dict)
    breaks: Collection[int] = ()

    @classmethod
    def from_dicts(cls, rows: Sequence[Mapping[str, Any]], columns: Sequence[str] = ()) -> Self:
        """`columns` come first, and then any other keys of the rows."""
        names = keys_of([columns, *rows])
        return cls(names, [[row.get(name) for name in names] for row in rows])

    def cells(self) -> list[list[str]]:
        """The rows as they are shown, in plain text."""
        return self._grid(str)[1:]

    def text(self) -> str:
        """Aligned columns for a terminal."""
        grid = self._aligned(self._grid(one_line, unmarked=" "))
        rule = "-" * cell_len("  ".join(grid[0]))
        rows = self._ruled(["  ".join(row).rstrip() for row in grid], rule)
        note = textwrap.wrap(one_line(self.note), max(len(rule), 80))
        return "\n".join(filter(None, [one_line(self.caption), rows, *note]))

    def markdown(self) -> str:
        header, *body = self._aligned(self._grid(escape.markdown, bold="**%s**"))
        rule = [
            "-" * max(cell_len(name) - 1, 2) + (":" if right else "-")
            for name, right in zip(header, self._columns_with(is_number), strict=True)
        ]
        table = "\n".join(f"| {' | '.join(row)} |" for row in [header, rule, *body])
        parts = [escape.markdown(self.caption), table, escape.markdown(self.note)]
        return "\n\n".join(filter(None, parts)) + "\n"

    def latex(self) -> str:
        """A `table` float that needs booktabs. With graphicx, a wide one shrinks to fit."""
        grid = self._grid(escape.latex, bold=r"\textbf{%s}", mark=r"\rlap{\textsuperscript{%s}}")
        caption = escape.latex(" ".join(filter(None, [self.caption, self.note])))
        rows = [" & ".join(row) + r" \\" for row in self._aligned(grid)]
        return _LATEX % {
            "caption": f"\\caption{{{caption}}}\n" if caption else "",
            "alignment": "".join("r" if right else "l" for right in self._columns_with(is_number)),
            "rows": self._ruled(rows, r"\midrule"),
        }

    def html(self) -> str:
        classes = [' class="number"' if right else "" for right in self._columns_with(is_number)]

        def tagged(tag: str, row: list[str]) -> str:
            kinds = (' class="day"' if _DAY.fullmatch(c) else classes[n] for n, c in enumerate(row))
            return "".join(f"<{tag}{k}>{cell}</{tag}>" for k, cell in zip(kinds, row, strict=True))

        header, *rows = self._grid(html.escape, bold="<b>%s</b>", mark="<sup>%s</sup>")
        head = f"<thead><tr>{tagged('th', header)}</tr></thead>"
        body = "\n".join(
            ('<tr class="break">' if at in self.breaks else "<tr>") + tagged("td", row) + "</tr>"
            for at, row in enumerate(rows)
        )
        caption = f'<p class="caption">{html.escape(self.caption)}</p>\n' if self.caption else ""
        note = f'\n<p class="note">{html.escape(self.note)}</p>' if self.note else ""
        table = f"<table>\n{head}\n<tbody>\n{body}\n</tbody></table>"
        return f'{caption}<div class="scroll">{table}</div>{note}'

    def csv(self) -> str:
        """Numbers at full precision, without caption or note."""
        return "".join(",".join(map(_csv_cell, row)) + "\n" for row in [self.columns, *self.rows])

    def _grid(
        self, quote: Callable[[str], str], bold: str = "%s", mark: str = "%s", unmarked: str = ""
    ) -> list[list[str]]:
        """The header and the rows in one format's markup.

        Args:
            unmarked: Follows the other cells of a column that has marks, so that digits line up.
        """
        has_marks = self._columns_with(lambda value: isinstance(value, Estimate) and value.mark)

        def cell(column: int, value: Any) -> str:
            shown = quote(show(value, self.formats.get(self.columns[column], "")))
            if isinstance(value, Estimate) and value.bold and shown:
                shown = bold % shown
            if isinstance(value, Estimate) and value.mark:
                return shown + mark % quote(value.mark)
            return shown + unmarked if has_marks[column] else shown

        rows = [[cell(at, value) for at, value in enumerate(row)] for row in self.rows]
        return [[quote(name) for name in self.columns], *rows]

    def _columns_with(self, test: Callable[[Any], object]) -> list[bool]:
        return [any(test(row[at]) for row in self.rows) for at in range(len(self.columns))]

    def _aligned(self, grid: list[list[str]]) -> list[list[str]]:
        """Fills each cell to its column's width on a screen. Numbers go to the right."""
        for at, right in enumerate(self._columns_with(is_number)):
            width = max(cell_len(row[at]) for row in grid)
            for row in grid:
                fill = " " * (width - cell_len(row[at]))
                row[at] = fill + row[at] if right else row[at] + fill
        return grid

    def _ruled(self, lines: list[str], rule: str) -> str:
        """Joins the header and the rows, with a rule below the header and at each break."""
        header, *rows = lines
        rows = [
            f"{rule}\n{row}" if at and at in self.breaks else row for at, row in enumerate(rows)
        ]
        return "\n".join([header, rule, *rows])


def _csv_cell(value: Any) -> str:
    if isinstance(value, Estimate):
        value = value.value
    if is_number(value):
        return "" if math.isnan(value) else str(value)
    return escape.csv(show(value))
