"""One table, rendered as terminal text, Markdown, LaTeX, HTML or CSV."""

import csv
import html
import io
import math
import textwrap
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any

from rich.cells import cell_len

from defcvr.reports import escape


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


def show(value: Any, spec: str = "") -> str:
    """A plain value as text. `spec` is a format for numbers, such as `.1%`; None and NaN are ''."""
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, Real):
        return str(value)
    if math.isnan(value):
        return ""
    if isinstance(value, Integral):
        return format(value, spec or ",")
    return format(value, spec or (",.0f" if abs(float(value)) >= 1e4 else ".4g"))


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

    def cells(self) -> list[list[str]]:
        """The rows as they are shown, in plain text."""
        return [
            [self._shown(value, at) + _mark(value) for at, value in enumerate(row)]
            for row in self.rows
        ]

    def text(self) -> str:
        """Aligned columns for a terminal."""
        marked = [any(map(_mark, column)) for column in self._by_column()]

        def cell(value: Any, column: int) -> str:
            shown = escape.one_line(self._shown(value, column) + _mark(value))
            return shown + " " if marked[column] and not _mark(value) else shown

        grid, widths = self._padded(escape.one_line, cell)
        header, *body = ["  ".join(row).rstrip() for row in grid]
        rule = "-" * (sum(widths) + 2 * len(widths) - 2)
        lines = [escape.one_line(self.caption)] if self.caption else []
        lines += [header, rule, *self._with_breaks(body, rule)]
        lines += textwrap.wrap(escape.one_line(self.note), max(len(rule), 80))
        return "\n".join(lines)

    def markdown(self) -> str:
        cell = self._styled(escape.markdown, "**{}**", "{}")
        (header, *body), widths = self._padded(escape.markdown, cell)
        rule = [
            "-" * max(width - 1, 2) + (":" if right else "-")
            for width, right in zip(widths, self._numeric(), strict=True)
        ]
        table = "\n".join(f"| {' | '.join(row)} |" for row in [header, rule, *body])
        parts = [escape.markdown(self.caption), table, escape.markdown(self.note)]
        return "\n\n".join(filter(None, parts)) + "\n"

    def latex(self) -> str:
        """A `table` float that needs booktabs. With graphicx, a wide one shrinks to fit."""
        cell = self._styled(escape.latex, r"\textbf{{{}}}", r"\rlap{{\textsuperscript{{{}}}}}")
        header, *body = [" & ".join(row) + r" \\" for row in self._padded(escape.latex, cell)[0]]
        caption = escape.latex(" ".join(filter(None, [self.caption, self.note])))
        alignment = "".join("r" if right else "l" for right in self._numeric())
        lines = [
            r"\begin{table}[htbp]",
            r"\centering",
            *([rf"\caption{{{caption}}}"] if caption else []),
            r"\smallskip\sbox0{\small%",
            rf"\begin{{tabular}}{{{alignment}}}",
            r"\toprule",
            header,
            r"\midrule",
            *self._with_breaks(body, r"\midrule"),
            r"\bottomrule",
            r"\end{tabular}}%",
            r"\ifdefined\resizebox\ifdim\wd0>\linewidth"
            r"\sbox0{\resizebox{\linewidth}{!}{\usebox0}}\fi\fi\usebox0",
            r"\end{table}",
        ]
        return "\n".join(lines) + "\n"

    def html(self) -> str:
        cell = self._styled(html.escape, "<b>{}</b>", "<sup>{}</sup>")
        classes = [' class="number"' if right else "" for right in self._numeric()]
        header = "".join(
            f"<th{style}>{html.escape(name)}</th>"
            for name, style in zip(self.columns, classes, strict=True)
        )
        body = "\n".join(
            ('<tr class="break">' if index in self.breaks else "<tr>")
            + "".join(f"<td{classes[at]}>{cell(value, at)}</td>" for at, value in enumerate(row))
            + "</tr>"
            for index, row in enumerate(self.rows)
        )
        caption = f'<p class="caption">{html.escape(self.caption)}</p>\n' if self.caption else ""
        note = f'\n<p class="note">{html.escape(self.note)}</p>' if self.note else ""
        return (
            f'{caption}<div class="scroll"><table>\n<thead><tr>{header}</tr></thead>\n'
            f"<tbody>\n{body}\n</tbody></table></div>{note}"
        )

    def csv(self) -> str:
        """Numbers at full precision, without caption or note."""
        buffer = io.StringIO()
        writer = csv.writer(buffer)
        lines = []
        for row in [self.columns, *self.rows]:
            # The writer quotes only the line ends that it writes, so let it write both kinds.
            writer.writerow(map(_csv_cell, row))
            lines.append(buffer.getvalue().removesuffix("\r\n"))
            buffer.seek(0)
            buffer.truncate()
        return "\n".join(lines) + "\n"

    def _by_column(self) -> list[Sequence[Any]]:
        return [column[1:] for column in zip(self.columns, *self.rows, strict=True)]

    def _numeric(self) -> list[bool]:
        return [any(map(_is_number, column)) for column in self._by_column()]

    def _shown(self, value: Any, column: int) -> str:
        spec = self.formats.get(self.columns[column], "")
        if not isinstance(value, Estimate):
            return show(value, spec)
        shown = show(value.value, spec)
        if shown and (error := show(value.error, spec)):
            shown += f" ± {error}"
        if shown and value.interval:
            shown += f" [{show(value.interval[0], spec)}, {show(value.interval[1], spec)}]"
        return shown

    def _styled(
        self, quote: Callable[[str], str], bold: str, mark: str
    ) -> Callable[[Any, int], str]:
        def cell(value: Any, column: int) -> str:
            shown = quote(self._shown(value, column))
            if shown and isinstance(value, Estimate) and value.bold:
                shown = bold.format(shown)
            return shown + mark.format(quote(value.mark)) if _mark(value) else shown

        return cell

    def _padded(
        self, quote: Callable[[str], str], cell: Callable[[Any, int], str]
    ) -> tuple[list[list[str]], list[int]]:
        """The header and the rows, each cell filled to its column's width; and those widths."""
        grid = [[quote(name) for name in self.columns]]
        grid += [[cell(value, at) for at, value in enumerate(row)] for row in self.rows]
        widths = [max(map(cell_len, column)) for column in zip(*grid, strict=True)]
        numeric = self._numeric()
        for row in grid:
            for at, shown in enumerate(row):
                fill = " " * (widths[at] - cell_len(shown))
                row[at] = fill + shown if numeric[at] else shown + fill
        return grid, widths

    def _with_breaks(self, lines: list[str], rule: str) -> list[str]:
        return [
            f"{rule}\n{line}" if index and index in self.breaks else line
            for index, line in enumerate(lines)
        ]


def _mark(value: Any) -> str:
    return value.mark if isinstance(value, Estimate) else ""


def _is_number(value: Any) -> bool:
    return isinstance(value, Real | Estimate) and not isinstance(value, bool)


def _csv_cell(value: Any) -> str:
    if isinstance(value, Estimate):
        value = value.value
    if _is_number(value):
        return "" if math.isnan(value) else str(value)
    return escape.spreadsheet(show(value))
