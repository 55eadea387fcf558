import csv
import datetime
import io
import math
from xml.etree import ElementTree

import numpy as np
import pytest
from markdown_it import MarkdownIt

from defcvr.reports.tables import Estimate, ReportTable
from defcvr.terminal import one_line


@pytest.fixture
def table(awkward):
    rows = [[name, Estimate(0.5, 0.01, mark="†", bold=True)] for name in awkward]
    return ReportTable(["<b>", "50%"], rows, "<i> & $", "# a_b", breaks=[2])


def first_cells(markup):
    root = ElementTree.fromstring(f"<root>{markup}</root>")
    return [row[0] for row in root.iter("tr")]


def test_text_is_aligned_by_display_width():
    rows = [["東京", Estimate(0.5, 0.01, mark="†")], ["b", Estimate(0.25)], ["ref", None]]
    table = ReportTable(["name", "auc"], rows, formats={"auc": ".2f"}, breaks=[2])
    assert table.text().splitlines() == [
        "name           auc",
        "------------------",
        "東京  0.50 ± 0.01†",
        "b            0.25",
        "------------------",
        "ref",
    ]


def test_values_are_shown_by_their_type():
    row = [12345, np.float32(0.25), 123456.7, math.nan, True, datetime.date(2024, 3, 1), 0.5]
    row.append(Estimate(1.0, interval=(0.5, 2.0)))
    table = ReportTable(list("abcdefgh"), [row], formats={"g": ".0%"})
    assert table.cells() == [
        ["12,345", "0.25", "123,457", "", "true", "2024-03-01", "50%", "1 [0.5, 2]"]
    ]


def test_terminal_text_has_no_control_characters(table, awkward):
    assert "\x1b" not in table.text()
    assert len(table.text().splitlines()) == len(awkward) + 5


def test_html_keeps_text_as_text(table, awkward):
    cells = first_cells(table.html().replace("\x1b", r"\x1b"))
    assert [one_line(cell.text) for cell in cells] == ["<b>", *map(one_line, awkward)]


def test_markdown_keeps_text_as_text(table, awkward):
    markup = MarkdownIt("commonmark").enable("table").render(table.markdown())
    assert [cell.text for cell in first_cells(markup)] == [
        one_line(name).strip() for name in ["<b>", *awkward]
    ]
    assert "<strong>0.5 ± 0.01</strong>†" in markup
    assert "<p># a_b</p>" in markup


def test_latex_compiles_with_booktabs_alone(table, compile_latex):
    assert r"50\%\_off" in table.latex()
    assert r"\$x\$" in table.latex()
    compile_latex(table.latex())


def test_wide_latex_shrinks_with_graphicx(compile_latex):
    wide = ReportTable([f"column {at}" for at in range(12)], [list(range(12))])
    assert "Overfull" not in compile_latex(wide.latex(), "booktabs,graphicx")


@pytest.mark.parametrize(
    ("value", "cell"),
    [
        *((text, "'" + text) for text in ["=1+1", "+A1", "-1+A1", "@SUM(A1)", " =1", "\t1"]),
        *((text, text) for text in ["-5", "007", "a'b", 'a,"b"', "a\rb", "a\nb"]),
        (-0.1234567890123, "-0.1234567890123"),
        (np.int64(-12345), "-12345"),
        (Estimate(-0.5, 0.1, mark="†"), "-0.5"),
        (math.nan, ""),
        (None, ""),
    ],
)
def test_csv_disarms_formulas_and_keeps_numbers(value, cell):
    text = ReportTable(["=a", "b"], [[value, 1]]).csv()
    assert list(csv.reader(io.StringIO(text, newline=""))) == [["'=a", "b"], [cell, "1"]]


def test_a_table_without_rows_renders():
    table = ReportTable(["only"], [])
    for output in (table.text(), table.markdown(), table.latex(), table.html(), table.csv()):
        assert "only" in output
