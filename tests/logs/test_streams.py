import json
import re

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from defcvr.data.encoder import CONSTANT, FIRST, MISSING, UNSEEN, Categorical, Encoder
from defcvr.data.io import inputs
from defcvr.data.logs import LogSource, streams
from defcvr.errors import DefcvrError
from logs.log_samples import CLEAN, COLUMNS, framed, simulated, written

USERS = Encoder((Categorical("user", ("7", "007", "NA", str(2**53 + 1), "true")),))


def codes(source, encoder=USERS, hints=None):
    return np.concatenate([piece.codes for piece in streams.read(source, encoder, hints)])


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (
            ["7", "007", "NA", "7.0", " 7", "", "8"],
            [0, 1, 2, 0, 0, MISSING - FIRST, UNSEEN - FIRST],
        ),
        ([7, 2**53 + 1, 2**53], [0, 3, UNSEEN - FIRST]),
        ([7.0, np.nan, 7.5], [0, MISSING - FIRST, UNSEEN - FIRST]),
        ([True, False], [4, UNSEEN - FIRST]),
    ],
)
def test_ids_read_alike_from_every_container(tmp_path, cells, expected):
    frame = pd.DataFrame({"USER": cells})
    frame.to_csv(tmp_path / "new.csv")
    frame.to_parquet(tmp_path / "new.parquet")
    for source in (frame, pl.from_pandas(frame), tmp_path / "new.csv", tmp_path / "new.parquet"):
        assert (codes(source).ravel() - FIRST).tolist() == expected


@pytest.mark.parametrize("name", ["test.parquet", "test.csv", "test.tsv.gz"])
def test_the_test_rows_encode_again_as_they_did_in_training(tmp_path, monkeypatch, name):
    monkeypatch.setattr(inputs, "BATCH", 100)
    source = framed(simulated(), as_of="2024-01-15", window="7d", categorical=["site"])
    data = source.load(0)
    with streams.writing(tmp_path / name) as write:
        for batch in data.test.identity.to_batches():
            write(batch)
    hints = json.loads(json.dumps(source.open().reading()))
    wall = np.asarray(data.test.identity["clicked_at"].cast("int64"))
    np.testing.assert_array_equal(data.encoder.encode(data.test.identity, wall), data.test.codes)
    np.testing.assert_array_equal(codes(tmp_path / name, data.encoder, hints), data.test.codes)


@pytest.mark.parametrize("resolution", ["day", "second"])
def test_elapsed_time_is_counted_as_in_training(resolution):
    frame = simulated(resolution=resolution)
    source = framed(frame, as_of="2024-02-05", categorical=[], numeric=[])
    data = source.load(0)
    timing = {"time": "clicked_at", "as_of": source.as_of, "resolution": data.clock.resolution}
    [piece] = streams.read(frame, data.encoder, **timing)
    np.testing.assert_allclose(piece.elapsed, source.clicks().elapsed, rtol=1e-6)
    np.testing.assert_array_equal(piece.codes, source.clicks().wide_codes())
    [piece] = streams.read(frame, data.encoder, number="price")
    np.testing.assert_array_equal(piece.elapsed, frame["price"])


def test_a_stray_quote_in_rows_to_score_is_refused(tmp_path):
    (tmp_path / "new.csv").write_text('user,note,site\n7,"red,a\nann,27",b\n')
    with pytest.raises(DefcvrError, match=r"new.csv, row 1: .*column 'note'"):
        codes(tmp_path / "new.csv")


def trained_on(folder, *files, delimiter="\t", **settings):
    """The hints of a log with a file for each pair of a click time and a price."""
    (folder / "log").mkdir()
    for number, (time, price) in enumerate(files):
        rows = {"clicked_at": [time], "bought_at": "", "campaign": "a", "price": price}
        pd.DataFrame(rows).to_csv(folder / f"log/{number}.csv", sep=delimiter, index=False)
    return json.loads(
        json.dumps(LogSource(path=folder / "log", **COLUMNS | settings).open().reading())
    )


def first_price(folder, hints, cells, delimiter="\t"):
    """None if it is refused with the setting that helps."""
    pd.DataFrame({"id": 1, "price": cells}).to_csv(folder / "new.csv", sep=delimiter, index=False)
    try:
        [piece] = streams.read(folder / "new.csv", Encoder((CONSTANT,)), hints, number="price")
    except DefcvrError as error:
        if re.search(r"row 1, column 'price'.*dataset\.decimal", str(error)):
            return None
        raise
    return piece.elapsed[0]


@pytest.mark.parametrize(
    ("prices", "cell", "alone_and_among_points_and_commas"),
    [
        (["2,5"], "1.234", [1234, None, 1234]),
        (["2,5"], "1,234", [1.234, None, 1.234]),
        (["2.5"], "1.234", [1.234, 1.234, None]),
        (["2.5"], "1,234", [1234, 1234, None]),
        (["1.234"], "1,234", [1234, 1234, None]),
        (["2"], "1.234", [1.234, 1.234, None]),
        (["2"], "1,234", [None, 1234, 1.234]),
        (["2,5", "2.5"], "1.234", [None, 1.234, 1234]),
    ],
)
def test_a_number_reads_as_it_would_alone_or_is_refused(
    tmp_path, prices, cell, alone_and_among_points_and_commas
):
    hints = trained_on(tmp_path, *(("2024-03-01", price) for price in prices))
    read = [first_price(tmp_path, hints, [cell, *others]) for others in ([], ["0.5"], ["0,5"])]
    assert read == alone_and_among_points_and_commas


def test_a_file_with_the_other_decimal_mark_reads_where_that_is_clear(tmp_path):
    hints = trained_on(tmp_path, ("2024-03-01", "2.5"), delimiter=",")
    assert first_price(tmp_path, hints, ["1.234,5", "0,5"]) == 1234.5
    assert first_price(tmp_path, hints, ["1,234"], ";") is None
    assert first_price(tmp_path, hints, ["1,234", "0,5"], ";") == 1.234
    assert first_price(tmp_path, hints | {"decimal": "comma"}, ["1.234", "0,5"]) == 1234
    assert first_price(tmp_path, hints | {"decimal": "comma"}, ["1.234"]) == 1234
    assert first_price(tmp_path, hints | {"decimal": "comma"}, ["1.234", "0.5"]) is None


def test_the_mark_that_training_used_outranks_its_setting_and_its_delimiter(tmp_path):
    hints = trained_on(tmp_path, ("2024-03-01", "2.5"), delimiter=";", decimal="comma")
    assert first_price(tmp_path, hints, ["1.234"], ";") == 1.234


def test_typed_numbers_settle_no_mark(tmp_path):
    hints = framed(simulated()).open().reading()
    assert first_price(tmp_path, hints, ["1.234"]) == 1.234
    assert first_price(tmp_path, hints, ["1.234", "0,5"]) is None
    assert first_price(tmp_path, hints, ["1,234"]) is None


def test_without_conventions_each_file_settles_its_own_mark(tmp_path):
    assert first_price(tmp_path, {"decimal": None}, ["1.234", "0,5"]) == 1234


def test_the_hints_are_of_the_files_as_they_were_read(tmp_path):
    log = written(tmp_path, CLEAN).open()
    (tmp_path / "log.csv").unlink()
    assert first_price(tmp_path, log.load(0).provenance["reading"], ["1,234"]) == 1234


@pytest.mark.parametrize(
    ("training", "cells", "settings", "days"),
    [
        (["13/01/2024"], ["03/04/2024"], {}, 28),
        (["01/13/2024"], ["03/04/2024"], {}, 58),
        (["13/01/2024"], ["03/04/2024", "13/04/2024"], {}, 28),
        (["13/01/2024"], ["03/04/2024", "04/13/2024"], {}, None),
        (["13/01/2024"], ["04/13/2024", "04/04/2024"], {}, 18),
        (["13/01/2024"], ["03/04/2024"], {"date_format": "%m/%d/%Y"}, 58),
        (["01/13/2024"], ["03.04.2024"], {}, None),
        (["13/01/2024", "01/13/2024"], ["03/04/2024"], {}, None),
        (["2024-01-13"], ["03/04/2024"], {}, None),
        (["2024-01-13"], ["03/04/2024", "13/04/2024"], {}, 28),
    ],
)
def test_a_date_reads_in_the_order_of_training_or_is_refused(
    tmp_path, training, cells, settings, days
):
    hints = trained_on(tmp_path, *((time, "1") for time in training)) | settings
    pieces = streams.read({"user": cells, "at": cells}, USERS, hints, time="at", as_of="2024-05-01")
    if days is None:
        with pytest.raises(DefcvrError, match=r"row 1, column 'at'.*dataset\.date_format"):
            list(pieces)
    else:
        assert next(pieces).elapsed[0] == days


def test_rows_pass_through_unchanged(tmp_path):
    text = 'user,note\n007,"a, ""b""\nc"\n7.0, 1e3 \n,=1+1\n'
    (tmp_path / "in.csv").write_text(text)
    with streams.writing(tmp_path / "out.csv") as write:
        for piece in streams.read(tmp_path / "in.csv", USERS):
            write(piece.rows)
    assert (tmp_path / "out.csv").read_text() == text


def test_an_empty_row_is_scored_only_if_all_its_cells_are_features(tmp_path):
    encoder = written(tmp_path, CLEAN).load(0).encoder
    for text, rows in {"campaign,price\na,1\n,\n": 2, "id,campaign,price\n1,a,1\n,,\n": 1}.items():
        (tmp_path / "new.csv").write_text(text)
        assert len(codes(tmp_path / "new.csv", encoder)) == rows


def test_an_input_without_rows_gives_one_empty_piece(tmp_path):
    (tmp_path / "new.csv").write_text("user\n")
    pq.write_table(pa.table({"user": pa.array([], pa.int64())}), tmp_path / "new.parquet")
    for source in (tmp_path / "new.csv", tmp_path / "new.parquet", {"user": []}):
        assert codes(source).shape == (0, 1)


def test_the_writer_spares_its_inputs_and_leaves_no_half_file(tmp_path):
    (tmp_path / "in.csv").write_text("user\n7\n")
    (tmp_path / "link.csv").symlink_to("in.csv")
    for name, message in {"in.csv": "an input", "link.csv": "an input", "a.xlsx": "end in"}.items():
        with pytest.raises(DefcvrError, match=message):
            streams.writing(tmp_path / name, [tmp_path / "i*.csv"]).__enter__()

    def write_unlike_batches():
        with streams.writing(tmp_path / "out.parquet") as write:
            write(pa.record_batch({"a": [1]}))
            write(pa.record_batch({"b": [1]}))

    with pytest.raises(DefcvrError, match="differ in their columns"):
        write_unlike_batches()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.csv", "link.csv"]
