import math
import re
import subprocess
import sys

import numpy as np
import pytest

from defcvr.data.logs import CriteoSource, LogSource, SyntheticLogSource, streams
from defcvr.data.ratings import SyntheticSource
from defcvr.data.simulate.clicks import SHAPES
from defcvr.errors import DefcvrError
from logs.log_samples import assert_same, truth


@pytest.mark.parametrize("resolution", ["second", "day"])
@pytest.mark.parametrize("shape", SHAPES)
def test_the_stated_truth_is_what_was_drawn(shape, resolution):
    settings = {"delay_shape": shape, "resolution": resolution, "interactions": 0.5}
    source = SyntheticLogSource(rows=60_000, days=15, window="10d", base_rate=0.4, **settings)
    data = source.load(0)
    train, test = data.train, data.test
    cvr, arrived = truth(source, train.rows)
    seen = cvr * arrived
    checks = [(test.true_cvr, test.label), (cvr, data.eventual)]
    checks += [(seen[rows], train.converted[rows]) for rows in (train.elapsed < 3, seen > 0.4)]
    for chance, outcome in checks:
        assert abs(chance.sum() - outcome.sum()) < 4 * math.sqrt((chance * (1 - chance)).sum())
    assert test.true_cvr.mean() == pytest.approx(0.4, abs=0.01)


@pytest.mark.parametrize(
    "source",
    [SyntheticLogSource(rows=3000, selection=1, train_period="7d"), SyntheticSource(rows=3000)],
)
def test_no_row_to_learn_from_carries_the_truth(source):
    data = source.load(0)
    assert data.test.true_cvr is not None
    assert not any(table.columns for table in (data.train, data.validation, data.earlier) if table)


def test_drift_and_selection_bias_the_training_rows():
    drifting = SyntheticLogSource(rows=20_000, drift=-1)
    assert drifting.load(0).test.true_cvr.mean() < 0.8 * truth(drifting)[0].mean()
    source = SyntheticLogSource(rows=60_000, selection=1)
    data = source.load(0)
    cvr, overall = truth(source, data.train.rows)[0], data.test.true_cvr.mean()
    assert cvr.mean() > 1.15 * overall
    assert np.average(cvr, weights=1 / data.train.propensity) == pytest.approx(overall, rel=0.03)
    assert data.unobserved.share == pytest.approx(0.7, abs=0.01)


@pytest.mark.parametrize("name", ["log.csv", "log.parquet"])
def test_a_written_log_loads_as_the_simulator_does(tmp_path, name):
    source = SyntheticLogSource(rows=3000, selection=1, world=3)
    source.write(tmp_path / name)
    from_file = LogSource(
        path=tmp_path / name,
        click_time="clicked_at",
        conversion_time="bought_at",
        categorical=["campaign", "device", "country", "site"],
        numeric=["price"],
        clicked="clicked",
        as_of="28d",
    )
    assert_same(from_file, source)
    assert source.replace(world=4).load(0).encoder != source.load(0).encoder


def test_criteo_format(tmp_path, monkeypatch):
    monkeypatch.setenv("DEFCVR_DATA", str(tmp_path))
    with pytest.raises(DefcvrError, match=r"labs\.criteo\.com.*data\.txt"):
        CriteoSource().load(0)
    path = tmp_path / "criteo/data.txt"
    SyntheticLogSource(rows=2000, days=60).write(path, "criteo")
    lines = path.read_text().splitlines()
    assert all(re.fullmatch(r"\d+(\t\d*){9}(\t([0-9a-f]{8})?){9}", line) for line in lines)

    source = CriteoSource(as_of=53 * 86_400)
    data, rows = source.load(0), source.clicks().wide_codes()
    assert data.encoder.cross_bits == 22
    assert len(rows) == sum(int(line.split("\t")[0]) < 53 * 86_400 for line in lines)
    cells = [line.split("\t")[2] for line in lines[: len(rows)]]
    bins = [c if c in ("", "0") else int(math.log(int(c) + 0.5, 1.5)) for c in cells]
    codes = rows[:, [field.name for field in data.encoder.inputs].index("i1")]
    assert len(set(zip(bins, codes, strict=True))) == len(set(bins)) == len(set(codes)) > 10
    [piece] = streams.read(path, data.encoder, data.provenance["reading"])
    np.testing.assert_array_equal(piece.codes[: len(rows)], rows)


def test_the_settings_and_the_audit_import_nothing_heavy():
    heavy = {"torch", "hydra", "pandas", "matplotlib", "scipy"}
    code = f"import sys, defcvr.analyses.audit; assert not {heavy} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
