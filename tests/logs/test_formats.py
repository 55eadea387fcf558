"""Folders as Spark writes them, Delta tables and workbooks."""

import gzip
import sys
import uuid
from datetime import datetime

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter
from deltalake import DeltaTable, write_deltalake

from defcvr.data.logs import LogSource, streams
from defcvr.errors import DefcvrError
from logs.log_samples import CLEAN, COLUMNS, assert_same, framed, simulated, written

HEADER = ["clicked_at", "bought_at", "campaign", "price"]
ROWS = [
    [datetime(2024, 3, 1, 10, 0, 1), datetime(2024, 3, 3, 22, 0, 1), "Zürich", 1234.5],
    [datetime(2024, 3, 2, 9, 30), None, "007", 2.25],
    [datetime(2024, 3, 14, 15, 0, 30), datetime(2024, 3, 14, 15, 0, 30), "NA", 3],
    [datetime(2024, 3, 20, 23, 59, 59), None, None, None],
]


def source(path, **settings):
    return LogSource(path=path, **COLUMNS | settings)


def scored_rows(path, like):
    batches = streams.read(path, like.load(0).encoder)
    return pa.Table.from_batches(batch.rows for batch in batches)


@pytest.mark.parametrize("pattern", ["t", "t/**/*", "t/_day=*"])
def test_a_folder_as_spark_writes_it(tmp_path, pattern):
    root = tmp_path / "lr=0.1"
    frame = simulated(rows=400)[HEADER]
    frame["campaign"] = np.repeat(["007", "a/b c", None], [100, 100, 200])
    never = frame["bought_at"].astype("datetime64[us]").fillna(datetime(9999, 12, 31))
    table = pa.table(frame.assign(bought_at=never).drop(columns="campaign"))
    for name, rows in {
        "_day=1/campaign=007/0.parquet": table[:100],
        "_day=1/campaign=007/.0.parquet.crc": table,
        "_day=1/campaign=a%2Fb%20c/0.parquet": table[100:200],
        "_day=2/campaign=__HIVE_DEFAULT_PARTITION__/0.parquet": table[200:],
        "_temporary/0/0.parquet": table,
        "0.parquet": pa.table({"other": pa.nulls(0)}),
        "_SUCCESS": table,
    }.items():
        (root / "t" / name).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(rows, root / "t" / name, use_deprecated_int96_timestamps=True)
    (root / "t/1.parquet").touch()
    (root / "t/2.csv.gz").write_bytes(gzip.compress(b""))
    assert_same(source(root / pattern, missing=["9999-12-31"]), framed(frame))
    rows = scored_rows(root / pattern, framed(frame))
    assert rows.column_names == [*table.column_names, "_day", "campaign"]
    one = source(root / "t/_day=1/campaign=007", missing=["9999-12-31"])
    assert one.values("campaign") == {"007": 100}


def test_partitions_of_text_keep_no_blank_row_and_yield_to_a_column(tmp_path):
    (folder := tmp_path / "t/day=1/Campaign=x").mkdir(parents=True)
    written(folder, CLEAN + ",,,\n")
    log = source(tmp_path / "t").open()
    assert (log.values("day"), len(log.events)) == ({"1": 4}, 4)
    assert_same(log, written(tmp_path, CLEAN))


def test_sparks_times_are_in_utc(tmp_path):
    frame = simulated(rows=300)[HEADER]
    table = pa.table(frame)
    with pq.ParquetWriter(
        tmp_path / "0.parquet", table.schema, use_deprecated_int96_timestamps=True
    ) as writer:
        writer.write(table)
        writer.add_key_value_metadata({"org.apache.spark.version": "4.0.0"})
    zoned = frame.assign(**{name: frame[name].dt.tz_localize("UTC") for name in HEADER[:2]})
    assert_same(source(tmp_path, timezone="Asia/Tokyo"), framed(zoned, timezone="Asia/Tokyo"))


@pytest.mark.parametrize("kind", [pa.binary(), pa.binary(16), pa.uuid()])
@pytest.mark.parametrize("scale", [1, 2**119 + 2**70 + 201])
def test_binary_uuids_match_their_text(kind, scale):
    frame, ids = simulated(rows=120), [uuid.UUID(int=scale * n) for n in range(120)]
    keys = pa.array([b"x" * 16, *(each.bytes for each in ids[:-1]), None], kind)[1:]
    clicks = pa.table(frame.drop(columns="bought_at")).append_column("id", keys)
    conversions = frame.assign(id=[*map(str, ids)])[:-1][["id", "bought_at"]].dropna()
    frame.loc[119, "bought_at"] = pd.NaT
    assert_same(framed(clicks, conversions, key="id"), framed(frame))


def test_binary_text_stays_text():
    frame = simulated(rows=100)
    assert [*framed(frame.assign(c="Zürich Nord 123".encode())).values("c")] == ["Zürich Nord 123"]
    with pytest.raises(DefcvrError, match="'c' holds bytes"):
        framed(frame.assign(c=b"\xff")).values("c")


def test_fields_of_structs(tmp_path):
    frame = simulated(rows=300)[HEADER]
    frame.loc[7, ["campaign", "price"]] = None
    nested = frame[HEADER[:2]].assign(
        ad=[{"utm": {"Name": c}, "price": p} for c, p in frame[HEADER[2:]].values]
    )
    nested.loc[7, "ad"] = None
    table = pa.Table.from_pandas(nested)
    pq.write_table(table, tmp_path / "log.parquet")
    write_deltalake(tmp_path / "t", table)
    names = {"categorical": ["ad.utm.name"], "numeric": ["ad.price"]}
    expected = framed(frame.set_axis([*HEADER[:2], "ad.utm.name", "ad.price"], axis=1), **names)
    for each in (nested, table, pl.from_arrow(table)):
        assert_same(framed(each, **names), expected)
    for name in ("log.parquet", "t"):
        assert_same(source(tmp_path / name, **names), expected)
    rows = scored_rows(tmp_path / "log.parquet", expected)
    assert rows["ad"] == table["ad"]
    with streams.writing(tmp_path / "out.csv") as write:
        write(rows.to_batches()[0])
    assert_same(source(tmp_path / "out.csv", **names), expected)
    for name, message in {"ad.prize": "mean 'ad.price'", "ad": "name: .*[.]utm"}.items():
        with pytest.raises(DefcvrError, match=message):
            source(tmp_path / "log.parquet", **names).values(name)


@pytest.mark.parametrize(
    "features", [{}, {"delta.enableDeletionVectors": "true"}, {"delta.columnMapping.mode": "name"}]
)
def test_a_delta_table_gives_its_current_rows(tmp_path, features):
    frame, log = simulated(rows=400), source(tmp_path)
    write_deltalake(tmp_path, frame[:200], partition_by=["device"], configuration=features)
    first = log.open()
    write_deltalake(tmp_path, frame[200:], mode="append")
    DeltaTable(tmp_path).delete("country = 'country_1'")
    latest, kept = log.open(), frame[frame["country"] != "country_1"]
    # Columns that are read later belong to the same version, and to the same rows.
    for opened, rows in (first, frame[:200]), (latest, kept):
        found = zip(
            opened.events.number("price"), opened.events.text("device").to_pylist(), strict=True
        )
        assert sorted(found) == sorted(zip(rows["price"], rows["device"], strict=True))
    assert len(scored_rows(tmp_path, log)) == len(kept)
    with pytest.raises(DefcvrError, match=r"is a Delta Lake table.*Give that folder"):
        source(tmp_path / "**/*.parquet").open()


def workbook(path, **sheets):
    with xlsxwriter.Workbook(path, {"default_date_format": "dd/mm/yy"}) as book:
        for name, rows in sheets.items():
            sheet = book.add_worksheet(name)
            for number, row in enumerate(rows):
                for at, cell in enumerate(row):
                    if cell == "#N/A":
                        sheet.write_formula(number, at, "=NA()", None, cell)
                    else:
                        sheet.write(number, at, cell)
    return path


def test_a_workbook_as_people_save_it(tmp_path):
    rows = [[], ["March's clicks"], ["campaign", "all"], [], HEADER, *ROWS[:2], [], *ROWS[2:]]
    rows[6] = ["2 Mar 2024 9:30", *ROWS[1][1:3], "2.25"]
    sheets = {"Notes": [["campaign", "see next"]], "Empty": [], "Log": [[None, *r] for r in rows]}
    for path in (
        workbook(tmp_path / "a.xlsx", **sheets),
        workbook(tmp_path / "b.xlsx", L=[HEADER, *ROWS]),
    ):
        assert_same(source(path), written(tmp_path, CLEAN))
        assert len(scored_rows(path, source(path))) == 4


def test_sheets_are_named_where_several_fit(tmp_path):
    path = workbook(tmp_path / "a.xlsx", March=[HEADER, *ROWS], April=[HEADER, *ROWS[:2]])
    assert [len(source(f"{path}#{name}").open().events) for name in ("March", "April")] == [4, 2]
    for name, message in {"": "March, April.*a.xlsx#March", "#Apri": "mean 'April'"}.items():
        with pytest.raises(DefcvrError, match=message):
            source(f"{path}{name}").open()


@pytest.mark.parametrize(
    ("last", "message"),
    [
        ([ROWS[0][0], "#N/A"], "row 3, column 'bought_at': '#N/A' is not a date"),
        (["Total", None, None, 9], "row 3, column 'clicked_at': 'Total' is not a date"),
        ([*ROWS[0][:3], "1,5"], "column 'price': .* is not a number"),
    ],
)
def test_a_cell_that_cannot_be_read_is_named(tmp_path, last, message):
    path = workbook(tmp_path / "a.xlsx", Log=[["Title"], HEADER, [*ROWS[0][:3], 1.234], [], last])
    with pytest.raises(DefcvrError, match=message):
        source(path).open()


@pytest.mark.parametrize(
    ("file", "path", "module", "extra"),
    [("a.xlsx", "a.xlsx", "fastexcel", "excel"), ("_delta_log/0.json", "", "deltalake", "delta")],
)
def test_a_damaged_file_and_a_missing_extra(tmp_path, monkeypatch, file, path, module, extra):
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).write_text(CLEAN, "utf-8")
    with pytest.raises(DefcvrError, match="cannot be read"):
        source(tmp_path / path).open()
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(DefcvrError, match=rf"pip install 'defcvr\[{extra}\]'"):
        source(tmp_path / path).open()
