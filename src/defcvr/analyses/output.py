"""The tables that analyses write."""

from pathlib import Path

import pyarrow as pa

from defcvr.reports.tables import ReportTable
from defcvr.system.files import write_text


def write_table(path: Path, table: pa.Table) -> None:
    """As CSV in which a spreadsheet finds no formula."""
    rows = list(zip(*(column.to_pylist() for column in table.columns), strict=True))
    write_text(path, ReportTable(table.column_names, rows).csv())
