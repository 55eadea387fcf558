"""The NumPy parts equal the modules that they come from, and score where torch is missing."""

import math
import pickle
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import defcvr
from defcvr.backbones import FM, Backbone
from defcvr.config import presets
from defcvr.config.spec import ComponentSpec
from defcvr.config.trial import Trial
from defcvr.data.curve import estimate_curve
from defcvr.data.encoder import Categorical, Encoder
from defcvr.data.table import Clock
from defcvr.delays import Delay, Piecewise
from defcvr.serving import storage
from defcvr.serving.conversion import in_numpy
from defcvr.serving.networks import BackboneNetwork, DelayNetwork
from defcvr.serving.predictor import Predictor
from defcvr.stacking import Setup
from user_samples import COLUMNS

FIELDS = tuple(
    Categorical(name, tuple("uvwxyz"[:n])) for name, n in zip("abc", (6, 2, 4), strict=True)
)
SECOND, DAY = 1 / 86_400, 1.0
TWO_WEEKS = Clock(14.0, SECOND)


class OwnFM(FM):
    pass


class OwnPiecewise(Piecewise):
    pass


def spec(group, name, **settings):
    return ComponentSpec.of(group, presets.read(group, name) | settings)


def networks(backbone, delay, clock=TWO_WEEKS, fields=3):
    """Three copies of each, with random weights."""
    random, tick = np.random.default_rng(0), clock.resolution
    delays, elapsed = (t // tick * tick for t in random.exponential([[3], [20]], (2, 3000)))
    seen = (delays < elapsed) & (delays <= clock.window)
    curve = estimate_curve(np.where(seen, delays, np.nan), elapsed, clock)
    encoder = Encoder(FIELDS[:fields], pairs=((0, 1),) if fields > 1 else ())

    def weights(part, kind):
        module = part.build(kind, Setup(encoder, curve, [Trial()] * 3, backbone))
        named = module.named_parameters()
        return {name: random.normal(0, 0.4, v.shape).astype(np.float32) for name, v in named}

    common = encoder, curve, backbone
    member = BackboneNetwork(*common, weights(backbone, Backbone), copies=3, scale=0.8)
    delay = DelayNetwork(*common, weights(delay, Delay), copies=3, delay=delay)
    return Predictor(encoder, curve, (member,), delay)


def stored(model):
    return storage.restore(*storage.dump(in_numpy(model)))


def random_codes(model, rows=20_000):
    """Enough for several batches."""
    sizes = model.encoder.sizes
    return np.random.default_rng(1).integers(sizes, size=(rows, len(sizes)), dtype=np.int32)


@pytest.mark.parametrize(
    ("backbone", "fields", "kinds"),
    [
        (spec("backbone", "logreg"), 3, ["additive"]),
        (spec("backbone", "fm"), 3, ["additive", "factors"]),
        (spec("backbone", "fm"), 1, ["additive", "factors"]),
        (spec("backbone", "mf", biases=False), 2, ["factors"]),
    ],
)
def test_members_equal_their_backbone(backbone, fields, kinds):
    model = networks(backbone, spec("delay", "exponential"), fields=fields)
    converted, codes = stored(model), random_codes(model)
    assert [member.kind for member in converted.members] == kinds
    assert model.cvr(codes).std() > 0.01
    np.testing.assert_allclose(converted.cvr(codes), model.cvr(codes), atol=1e-6, rtol=0)
    assert converted.cvr(codes[:0]).shape == (0,)


@pytest.mark.parametrize("features", [True, False])
@pytest.mark.parametrize("window", [14.0, math.inf])
@pytest.mark.parametrize("tick", [SECOND, DAY])
@pytest.mark.parametrize("name", ["piecewise", "exponential"])
def test_proportional_hazards_equal_their_delay(name, tick, window, features):
    delay = spec("delay", name, features=features)
    model = networks(spec("backbone", "logreg"), delay, Clock(window, tick))
    converted, codes = stored(model), random_codes(model)
    limits = [-1, 0, model.curve.clock.maturity, np.inf]
    elapsed = np.r_[limits, 0:30, np.geomspace(SECOND, 200, len(codes) - 34)]
    arrived = converted.arrived(codes, elapsed)
    assert converted.delay.kind == "proportional_hazards"
    assert arrived[:4].tolist() == [0, 0, 1, 1]
    np.testing.assert_allclose(arrived, model.arrived(codes, elapsed), atol=1e-6, rtol=0)


def test_a_subclass_stays_a_network():
    backbone = replace(spec("backbone", "fm"), target=f"{__name__}.OwnFM")
    model = networks(
        backbone, replace(spec("delay", "piecewise"), target=f"{__name__}.OwnPiecewise")
    )
    converted = in_numpy(model)
    assert [part.kind for part in (*converted.members, converted.delay)] == ["backbone", "censored"]


WITHOUT_TORCH = """
import importlib.util, pickle, sys

class Missing:
    names = {"torch", "torchmetrics", "pytorch_lightning", "wandb", "matplotlib", "hydra"}
    names |= {"lightgbm", "scipy", "polars"}

    @classmethod
    def find_spec(cls, name, *_):
        if name in cls.names:
            raise ModuleNotFoundError(name=name)

sys.meta_path.insert(0, Missing)
with open("model.pickle", "rb") as file:
    unpickled = pickle.load(file)
import defcvr, numpy as np, pyarrow.parquet as pq

rows = "rows.parquet"
np.save("scores.npy", [
    [m.predict(rows), m.predict_value(rows), m.predict(rows, "3d"),
     m.predict_pending(rows, as_of="2024-03-02")]
    for m in (unpickled, defcvr.load("model"))
])
row = pq.read_table(rows).to_pylist()[0]
one = defcvr.load("model").score_one(row, "3d", as_of="2024-03-02")
np.save("one.npy", [unpickled.predict_one(row), *one.values()])
if importlib.util.find_spec("onnx"):
    unpickled.to_onnx("model.onnx", "3d", elapsed="days")
assert 0 < defcvr.load(f"{sys.argv[1]}/auto").predict_one(row, "3d") < 1
try:
    defcvr.load(f"{sys.argv[1]}/crosses")
except defcvr.DefcvrError as error:
    print(error)
Missing.names.remove("hydra")
from defcvr.cli.main import main

asked = "horizon=3d", "click_time=clicked_at", "as_of=2024-03-02"
main(["predict", "model=model", f"input={rows}", "output=scored.parquet", *asked])
"""


def test_a_model_of_auto_loads_and_scores_where_torch_is_missing(tmp_path):
    """The rate depends on a match of two ids, which takes embeddings, and on two thresholds."""
    random, count = np.random.default_rng(0), 12_000
    campaign, device, price = random.integers([[40], [40], [100]], size=(3, count))
    rate = 0.1 + 0.4 * (campaign % 2 == device % 2) + 0.4 * ((price > 50) == (campaign < 20))
    clicked = pd.Timestamp("2024-01-01") + pd.to_timedelta(random.uniform(0, 60, count), "D")
    bought = clicked + pd.to_timedelta(random.exponential(2, count), "D")
    bought = bought.where((random.random(count) < rate) & (bought < clicked.max()))
    clicks = pd.DataFrame({"campaign": campaign, "device": device, "price": price})
    clicks = clicks.assign(
        clicked_at=clicked, bought_at=bought, value=(price + 1.0) * bought.notna()
    )
    model = defcvr.CVRModel(value="value", **COLUMNS).fit(clicks)
    assert {member.kind for member in model.model_.members} == {"additive", "factors", "trees"}

    model.save(tmp_path / "model")
    (tmp_path / "model.pickle").write_bytes(pickle.dumps(model))
    (rows := clicks.head(300)).to_parquet(tmp_path / "rows.parquet")
    line = [sys.executable, "-c", WITHOUT_TORCH, Path(__file__).with_name("format_1")]
    assert b"part, which needs torch. Install" in subprocess.check_output(line, cwd=tmp_path)
    expected = {
        "cvr": model.predict(rows),
        "expected_value": model.predict_value(rows),
        "cvr_horizon": model.predict(rows, "3d"),
        "cvr_pending": model.predict_pending(rows, as_of="2024-03-02"),
    }
    command = pd.read_parquet(tmp_path / "scored.parquet")[list(expected)].T
    for scores in (*np.load(tmp_path / "scores.npy"), command):
        np.testing.assert_allclose(scores, list(expected.values()), rtol=1e-12)
    first = [scores[0] for scores in expected.values()]
    np.testing.assert_allclose(np.load(tmp_path / "one.npy"), [first[0], *first], rtol=1e-12)
