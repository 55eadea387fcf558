import hashlib
import tarfile
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest

from defcvr.data.encoder import FIRST
from defcvr.data.ratings import CoatSource, YahooSource
from defcvr.errors import DefcvrError
from logs.log_samples import outside_data
from ratings.rating_files import coat_files, coat_matrices, write_folder, write_zip, yahoo_files

TRAIN, TEST = coat_matrices()


def assert_holds_the_matrices(data, first_id=0, threshold=3):
    user, item = data.train.codes()[:, :2].T - FIRST
    assert len(user) == np.count_nonzero(TRAIN)
    assert (data.eventual == (TRAIN[user, item] >= threshold)).all()
    user, item = (np.asarray(data.test.identity[name]) - first_id for name in ("user", "item"))
    assert (TEST[user, item] > 0).all()
    assert (data.test.label == (TEST[user, item] >= threshold)).all()


@pytest.mark.parametrize("form", ["archive", "folder with archive", "folder", "CRLF"])
def test_coat_in_each_form(form, tmp_path):
    if "archive" in form:
        archive = write_zip(tmp_path / "coat.zip", coat_files())
    else:
        write_folder(tmp_path / "coat", coat_files("\r\n" if form == "CRLF" else "\n"))
    data = CoatSource(path=str(archive if form == "archive" else tmp_path), threshold=4).load(0)
    assert_holds_the_matrices(data, threshold=4)
    user, item, gender = data.train.codes().T - FIRST
    assert (gender == 1 - user % 2).all()
    np.testing.assert_allclose(data.train.propensity, (TRAIN[user, item] + 1) / 10)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("test.ascii", None, "test.ascii is missing"),
        ("train.ascii", lambda text: "", "train.ascii in .* is damaged"),
        ("train.ascii", lambda text: text[:-5], "train.ascii in .* is damaged"),
        ("train.ascii", lambda text: "x" + text[1:], "train.ascii in .* is damaged"),
        ("train.ascii", lambda text: "7" + text[1:], "row 1, column 1: ratings run"),
        ("test.ascii", lambda text: text.split("\n", 1)[1], r"has shape \(11, 9\)"),
        ("test.ascii", lambda text: "0 0 0 0 0 0 0 0 0\n" * 12, "two users need random ratings"),
        ("propensities.ascii", lambda text: text.replace("0.4", "0"), "values of 0 or less"),
        ("user_item_features/user_features_map.txt", None, "map.txt is missing"),
    ],
)
def test_damaged_coat_files_are_named(name, damage, message, tmp_path):
    files = coat_files()
    text = files.pop(name)
    write_folder(tmp_path, files | ({name: damage(text)} if damage else {}))
    with pytest.raises(DefcvrError, match=message):
        CoatSource(path=str(tmp_path)).load(0)


@pytest.mark.parametrize("damage", [lambda b: b[:200], lambda b: b[:60] + bytes(20) + b[80:]])
def test_a_damaged_archive_is_named(damage, tmp_path):
    archive = write_zip(tmp_path / "coat.zip", coat_files())
    archive.write_bytes(damage(archive.read_bytes()))
    with pytest.raises(DefcvrError, match=r"coat\.zip is damaged"):
        CoatSource(path=str(archive)).load(0)


@pytest.fixture
def served(tmp_path, monkeypatch):
    """The address and checksum of an archive on a loopback server, and an empty data folder."""
    monkeypatch.setenv("DEFCVR_DATA", str(tmp_path / "data"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    archive = write_zip(tmp_path / "served.zip", coat_files())
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as web:
        threading.Thread(target=web.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{web.server_port}/served.zip"
        yield {"url": url, "sha256": hashlib.sha256(archive.read_bytes()).hexdigest()}
        web.shutdown()


def test_coat_is_downloaded_once_and_is_the_same_data_before_and_after(served, tmp_path):
    stamp = CoatSource(**served).stamp()
    assert_holds_the_matrices(CoatSource(**served).load(0))
    (tmp_path / "served.zip").unlink()
    assert_holds_the_matrices(CoatSource(**served).load(0))
    assert CoatSource(**served).stamp() == stamp


@pytest.mark.parametrize(("key", "cause"), [("sha256", "checksum is wrong"), ("url", "HTTPError")])
def test_a_failed_download_says_why_and_leaves_no_file(served, key, cause, tmp_path):
    served[key] = served[key][:-4] + "0000"
    with pytest.raises(DefcvrError, match=f"{cause}.*Save the archive as"):
        CoatSource(**served).load(0)
    assert not [*(tmp_path / "data" / "coat").iterdir()]


def test_the_real_coat():
    source = CoatSource(path=str(outside_data("coat")))
    data = source.load(0)
    assert (len(data.train), len(data.validation), len(data.test.label)) == (6960, 464, 4176)
    assert data.eventual.mean() == pytest.approx(0.520, abs=1e-3)
    positives = data.validation.converted.sum() + data.test.label.sum()
    assert positives / 4640 == pytest.approx(0.401, abs=1e-3)
    assert len(data.encoder.attributes) == 8
    hidden = [source.load(seed).facts["train/mislabel_ratio"] for seed in range(10)]
    assert np.mean(hidden) == pytest.approx(0.2, abs=0.015)


@pytest.mark.parametrize("form", ["official", "renamed", "one file", "archive"])
def test_yahoo_in_each_form(form, tmp_path):
    path = write_folder(tmp_path / "R3", yahoo_files("") if form == "renamed" else yahoo_files())
    if form == "one file":
        path = next(path.iterdir())
    if form == "archive":
        (tmp_path / "packed").mkdir()
        with tarfile.open(tmp_path / "packed" / "dataset.tgz", "w:gz") as archive:
            archive.add(path, "R3")
        path = tmp_path / "packed"
    data = YahooSource(path=str(path)).load(0)
    assert_holds_the_matrices(data, first_id=1)
    assert data.test.top_k == 5


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, r"(?s)test file was not found.*dataset=synthetic dataset.users=15400"),
        ("\n", "is empty"),
        ("1\t2\t3\n1\t2\n", "is damaged"),
        ("1,2,3\n", "is damaged"),
        ("1\t2\n", "has 2 columns"),
        ("1\t2\t3\n1\t3\t9\n", "row 2: the rating is 9"),
    ],
)
def test_damaged_yahoo_files_are_named(text, message, tmp_path):
    files = {"train.txt": yahoo_files("")["train.txt"]} | ({"test.txt": text} if text else {})
    with pytest.raises(DefcvrError, match=message):
        YahooSource(path=str(write_folder(tmp_path, files))).load(0)
