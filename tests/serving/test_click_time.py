"""The extra codes: fine bins, and the hour and the weekday of a click."""

from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import defcvr
from defcvr.cli.main import main
from defcvr.data.encoder import FIRST, MISSING
from defcvr.data.logs import LogSource
from defcvr.serving import storage
from defcvr.serving.members import Additive
from defcvr.serving.onnx_export import write_onnx
from defcvr.serving.predict import PredictSettings, score
from defcvr.serving.predictor import Predictor

COLUMNS = {"click_time": "clicked_at", "conversion_time": "bought_at", "numeric": ["price"]}


def opened(frame, **settings):
    return LogSource.of(COLUMNS | {"window": "7d"} | settings).with_frames(frame).open()


@cache
def clicks():
    return defcvr.simulate(rows=4000, days=30).to_pandas()


@cache
def by_hour():
    """The logit is a tenth of the hour in Tokyo, and -1 without a click time."""
    frame = clicks().copy()
    for name in ("clicked_at", "bought_at"):
        frame[name] = frame[name].dt.tz_localize("UTC")
    data = opened(frame, timezone="Asia/Tokyo").load(0)
    table = np.append(np.full(FIRST, -1.0), np.arange(24) / 10)
    member = Additive(0.0, {(data.encoder.cycle_columns["hour"],): table})
    return Predictor(data.encoder, data.curve, (member,), about=data.provenance)


def test_the_extras_stay_with_their_rows():
    log = opened(clicks(), train_period="10d")
    data, encoder = log.load(0), log.encoding.encoder
    table = data.train.joined(data.validation).joined(data.earlier)
    rows = log.snapshot.train[np.append(data.train.rows, data.validation.rows)]
    source = clicks().iloc[np.append(rows, log.snapshot.earlier_sample)]
    codes = table.wide_codes() - FIRST
    assert table.codes().shape[1] == len(encoder.sizes) == 1
    assert codes[:, encoder.cycle_columns["hour"]].tolist() == source["clicked_at"].dt.hour.tolist()
    weekday = codes[:, encoder.cycle_columns["weekday"]]
    assert weekday.tolist() == source["clicked_at"].dt.day_of_week.tolist()
    fine = codes[np.argsort(source["price"].to_numpy()), encoder.fine_columns["price"]]
    assert (np.diff(fine) >= 0).all()
    assert len(set(fine)) > 200


def test_whole_days_have_no_hour():
    frame = defcvr.simulate(rows=1000, days=30, resolution="day")
    assert list(opened(frame).encoding.encoder.cycle_columns) == ["weekday"]


def test_predict_reads_the_click_time_where_there_is_one(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    storage.save(by_hour(), "model")
    rows = "1,2024-05-01T03:30Z\n1,2024-05-01 03:30\n1,\n"
    for column, settings, logits, said in [
        ("clicked_at", [], [1.2, 0.3, -1], "in 'clicked_at'; scored 1 row without one"),
        ("when", ["click_time=when"], [1.2, 0.3, -1], "Used the time of the click in 'when'"),
        ("when", ["dataset.timezone=UTC", "click_time=when"], [1.2, 1.2, -1], "Used"),
        ("when", [], [-1, -1, -1], "Found no click times in 'clicked_at'"),
    ]:
        Path("new.csv").write_text(f"price,{column}\n{rows}")
        main(["predict", "model=model", "input=new.csv", "output=out.csv", *settings])
        np.testing.assert_allclose(pd.read_csv("out.csv")["cvr"], expit(logits))
        assert said in capsys.readouterr().out


def test_a_model_that_needs_no_click_time_does_not_parse_it():
    model, rows = by_hour(), {"price": [1.0], "clicked_at": ["soon"]}
    with pytest.raises(defcvr.DefcvrError, match="soon"):
        score(model, rows, PredictSettings())
    timeless = Predictor(model.encoder, model.curve, (Additive(0.0),))
    assert score(timeless, rows, PredictSettings())["cvr"] == 0.5


def test_onnx_takes_the_click_time_for_missing(tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    assert write_onnx(by_hour(), tmp_path / "model.onnx") == (["price"], ["cvr"])
    [cvr] = runtime.InferenceSession(tmp_path / "model.onnx").run(["cvr"], {"price": [1.0, 2.0]})
    [table] = by_hour().members[0].tables.values()
    np.testing.assert_allclose(cvr, expit(table[MISSING]), atol=1e-6)
