import json

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from defcvr.data.encoder import FIRST, MISSING, UNSEEN, Categorical, Encoder
from defcvr.data.logs import parts, streams
from defcvr.errors import DefcvrError
from logs.log_samples import CLEAN, framed, simulated, written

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
    monkeypatch.setattr(parts, "BATCH", 100)
    source = framed(simulated(), as_of="2024-01-15", window="7d", categorical=["site"])
    data = source.load(0)
    with streams.writing(tmp_path / name) as write:
        for batch in data.test.identity.to_batches():
            write(batch)
    hints = json.loads(json.dumps(source.hints()))
    for piece in streams.read(tmp_path / name, data.encoder, hints):
        np.testing.assert_array_equal(piece.codes, data.encoder.encode(piece.columns))
    np.testing.assert_array_equal(codes(tmp_path / name, data.encoder, hints), data.test.codes)


@pytest.mark.parametrize("resolution", ["day", "second"])
def test_elapsed_time_is_counted_as_in_training(resolution):
    frame = simulated(resolution=resolution)
    source = framed(frame, as_of="2024-02-05", categorical=[], numeric=[])
    data = source.load(0)
    timing = {"time": "clicked_at", "as_of": source.as_of, "resolution": data.clock.resolution}
    [piece] = streams.read(frame, data.encoder, **timing)
    np.testing.assert_allclose(piece.extra, source.clicks().elapsed, rtol=1e-6)
    np.testing.assert_array_equal(piece.codes, source.clicks().codes())
    [piece] = streams.read(frame, data.encoder, number="price")
    np.testing.assert_array_equal(piece.extra, frame["price"])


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
