from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import defcvr
from defcvr.backbones import Backbone
from defcvr.cli.main import main
from defcvr.config import presets
from defcvr.config.spec import ComponentSpec
from defcvr.config.trial import Trial
from defcvr.data.encoder import Attribute, Categorical, Encoder, Numeric
from defcvr.delays import Delay
from defcvr.serving import storage
from defcvr.serving.conversion import in_numpy
from defcvr.serving.members import Additive
from defcvr.serving.networks import BackboneNetwork, DelayNetwork
from defcvr.serving.onnx_export import write_onnx
from defcvr.serving.predict import PredictSettings, score
from defcvr.serving.predictor import Predictor
from defcvr.stacking import Setup
from served_samples import whole_model
from user_samples import COLUMNS, arguments, exported, fitted

TEXTS = ["7", "7.0", "007", "True", "true", "Zürich", "Zu\u0308rich", "rare", "new", ""]


def random_model(name):
    """Three members with large random weights, which show a wrong code better than trained ones."""
    inputs = Categorical("cvr", ("7", "true", "Zürich"), ("rare",)), Numeric("add", (0.1, 2.0))
    encoder = Encoder(inputs, (Attribute("side", 0, (0, 1, 2, 3, 4, 3)),), 8, pairs=((0, 1),))
    settings = presets.read("backbone", name)
    if "biases" in settings:
        settings["biases"] = True
    part, curve = ComponentSpec.of("backbone", settings), fitted().model_.curve
    if not part.resolve(Backbone).side_features:
        encoder = encoder.without_attributes()
    backbone = part.build(Backbone, Setup(encoder, curve, [Trial()] * 3, part))
    random = np.random.default_rng(0)
    weights = {
        key: random.normal(0, 0.4, value.shape).astype(np.float32)
        for key, value in backbone.named_parameters()
    }
    network = BackboneNetwork(encoder, curve, part, weights, copies=3, scale=0.8)
    biases, *_ = network.split()
    model = Predictor(encoder, curve, (network, biases.scaled(-0.3), Additive(0.2)))
    return in_numpy(model)


@pytest.mark.parametrize("backbone", presets.options("backbone"))
def test_onnx_runtime_matches_predict(backbone, tmp_path, capfd):
    runtime = pytest.importorskip("onnxruntime")
    model, path = random_model(backbone), tmp_path / "model.onnx"
    storage.save(model, tmp_path / "model")
    main(["export", f"model={tmp_path / 'model'}", f"output={path}"])
    numbers = np.repeat([-5, 0.1, np.nextafter(0.1, 0), 2, 1e300, np.nan], len(TEXTS))
    texts = np.array(TEXTS * 6, object)
    expected = score(model, {"cvr": texts, "add": numbers}, PredictSettings())["cvr"]
    assert expected.std() > 0.01
    session = runtime.InferenceSession(path)
    for rows in (1, 2, len(texts)):
        [cvr] = session.run(["cvr"], {"input_cvr": texts[:rows], "add": numbers[:rows]})
        np.testing.assert_allclose(cvr, expected[:rows], atol=1e-5, rtol=0, strict=False)
    out, err = capfd.readouterr()
    assert (len(out.splitlines()), err) == (3, "")
    assert b".py" not in path.read_bytes()


def assert_graph_matches(model, path, columns, **asked):
    session = pytest.importorskip("onnxruntime").InferenceSession(path)
    expected = score(model, columns, PredictSettings(**asked))
    assert [output.name for output in session.get_outputs()] == list(expected)
    if (times := columns.get("clicked_at")) is not None:
        columns = columns | {"clicked_at": (times - np.datetime64(0, "s")) / np.timedelta64(1, "s")}
    for rows in (1, None):
        found = session.run(None, {name: values[:rows] for name, values in columns.items()})
        np.testing.assert_allclose(found, np.array([*expected.values()])[:, :rows], 1e-5, 1e-6)


def random_columns(count=400):
    random = np.random.default_rng(0)
    seconds = random.integers(-(10**8), 10**9, count)
    return {
        "campaign": random.choice([*TEXTS, "a", "later"], count).astype(object),
        "user_id": random.integers(25, size=count).astype(str).astype(object),
        "price": np.append([np.nan, 9.5], random.uniform(-3, 21, count - 2)),
        "age": np.append([np.nan, 0, 1e-9, 0.5, 14, 1e6], random.exponential(5, count - 6)),
        "clicked_at": np.where(seconds % 9, seconds.astype("M8[s]"), np.datetime64("NaT", "s")),
    }


@pytest.mark.parametrize("window", [14.0, np.inf])
@pytest.mark.parametrize("delay", ["by field", "common", "curve"])
def test_the_graph_gives_every_column_of_predict(delay, window, tmp_path, capfd):
    pytest.importorskip("onnx")
    model, path = whole_model(window), tmp_path / "model.onnx"
    delays = {"by field": model.delay, "common": replace(model.delay, effects=None), "curve": None}
    storage.save(model := replace(model, delay=delays[delay]), tmp_path / "model")
    asked = "horizon=3d", "elapsed=age", "click_time=clicked_at"
    main(["export", f"model={tmp_path / 'model'}", f"output={path}", *asked])
    assert_graph_matches(model, path, random_columns(), horizon="3d", elapsed="age")
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("name", ["weibull", "weibull_mixture", "lognormal", "nodef"])
def test_a_delay_in_torch_is_exported_too(name, tmp_path):
    pytest.importorskip("onnxscript")
    model, random = whole_model(), np.random.default_rng(0)
    delay, backbone = (
        ComponentSpec.of(group, presets.read(group, option))
        for group, option in (("delay", name), ("backbone", "logreg"))
    )
    module = delay.build(Delay, Setup(model.encoder, model.curve, [Trial()] * 2, backbone))
    weights = {n: random.normal(0, 0.2, v.shape).astype("f4") for n, v in module.named_parameters()}
    network = DelayNetwork(model.encoder, model.curve, backbone, weights, copies=2, delay=delay)
    model = replace(model, delay=network)
    write_onnx(model, tmp_path / "model.onnx", "3d", "age", "clicked_at")
    assert_graph_matches(
        model, tmp_path / "model.onnx", random_columns(), horizon="3d", elapsed="age"
    )


def test_what_cannot_be_exported_is_refused(tmp_path):
    with pytest.raises(defcvr.DefcvrError, match=r"ends in \.onnx"):
        fitted().to_onnx(tmp_path / "model.csv")
    with pytest.raises(defcvr.DefcvrError, match="elapsed=price is an input already"):
        fitted().to_onnx(tmp_path / "model.onnx", elapsed="price")
    with pytest.raises(SystemExit, match="horizon= is for a model's ONNX graph"):
        main(["export", "horizon=1d", f"output={tmp_path / 'weights.csv'}"])
    with pytest.raises(SystemExit, match="needs model="):
        main(["export", f"output={tmp_path / 'model.onnx'}"])
    for method in ("logreg", "logreg_dfm", "logreg_ulc"):
        with pytest.raises(defcvr.DefcvrError, match="does not work by row weights"):
            defcvr.row_weights(exported(), method=method, **COLUMNS)


def test_weights_restore_the_rate_of_all_displays(tmp_path):
    shape = {"rows": 30_000, "days": 25, "selection": 1}
    displays = exported(**shape).sample(frac=1, random_state=0, ignore_index=True)
    displays.to_parquet(path := tmp_path / "displays.parquet")
    named = {"clicked": "clicked", "propensity": "propensity"}
    settings = [*arguments(path), *(f"dataset.{k}={v}" for k, v in named.items()), "selection=ips"]
    main(["export", *settings, f"output={tmp_path / 'weights.csv'}"])
    weights = pd.read_csv(tmp_path / "weights.csv")

    clicks = displays[displays["clicked"] == 1]
    assert weights["row"].tolist() == (clicks.index + 1).tolist()
    assert weights["converted"].tolist() == clicks["bought_at"].notna().tolist()
    for partial in ("fsiw_weight", "ips_weight"):
        assert abs(np.average(weights["converted"], weights=weights[partial]) - 0.3) > 0.03
    assert np.average(weights["converted"], weights=weights["weight"]) == pytest.approx(
        0.3, abs=0.025
    )
    own = defcvr.row_weights(displays, selection="ips", **COLUMNS, **named)
    np.testing.assert_allclose(own["weight"], weights["weight"], rtol=1e-6)
    with pytest.raises(SystemExit, match="is an input"):
        main(["export", *settings, f"output={path}"])
