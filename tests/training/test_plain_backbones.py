"""Stock torch modules as backbones."""

from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from defcvr.backbones import Backbone
from defcvr.config import presets
from defcvr.config.recipe import Recipe
from defcvr.config.trainer import TrainerConfig
from defcvr.config.trial import Trial
from defcvr.data.logs import SyntheticLogSource
from defcvr.errors import DefcvrError
from defcvr.estimators import FitContext, fit
from defcvr.metrics.scores import log_losses
from defcvr.serving import storage
from defcvr.serving.onnx_export import write_onnx
from defcvr.stacking import Embedding
from samples import Killed, displays, kill_after, predicted

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "own_backbone"


def recipe(method, backbone=None, **overrides):
    overrides["backbone"] = "transformer"
    config = presets.compose(method, overrides, [presets.importable(EXAMPLE)])
    return Recipe.of(config | {"backbone": backbone or config["backbone"]})


def short(epochs=2, **context):
    return FitContext(TrainerConfig(max_epochs=epochs, checkpoint_seconds=0), **context)


@cache
def log():
    return SyntheticLogSource(rows=25_000, mean_delay=8).load(0)


@cache
def on_log(method):
    return fit(recipe(method), log(), [Trial()])[0]


def test_the_docs_show_the_example_as_it_is():
    texts = [file.read_text() for file in EXAMPLE.rglob("*") if file.suffix in (".py", ".yaml")]
    assert len(texts) == 2
    assert all(text in (ROOT / "docs" / "extending.md").read_text() for text in texts)
    assert "".join(texts).count("\n") < 30


@pytest.mark.parametrize("method", ["logreg_dfm", "logreg_fsiw"])
def test_a_transformer_corrects_the_delay(method):
    truth = log().test.true_cvr
    ours, ignoring = (predicted(on_log(name), log()) for name in (method, "logreg"))
    assert np.corrcoef(ours, truth)[0, 1] > 0.85
    assert ours.mean() == pytest.approx(truth.mean(), rel=0.1)
    assert ignoring.mean() < 0.85 * truth.mean()


def test_the_stored_model_is_the_one_that_was_validated(tmp_path):
    storage.save(on_log("logreg_dfm").model, tmp_path / "model")
    model, held_out = storage.load(tmp_path / "model"), log().validation
    shown = model.cvr(held_out.codes()) * model.arrived(held_out.codes(), held_out.elapsed)
    score = log_losses(shown, held_out.converted).mean()
    assert score == pytest.approx(on_log("logreg_dfm").score, rel=1e-5)
    assert model.cvr(held_out.codes()[:1]) == pytest.approx(
        model.cvr(held_out.codes())[0], rel=1e-5
    )


@pytest.mark.parametrize("method", ["logreg_dfm", "logreg_fsiw"])
@pytest.mark.skipif(torch.__version__ < "2.7", reason="it cannot export attention or batch norm")
def test_a_transformer_exports_to_onnx(method, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    result, test = on_log(method), log().test
    names, _ = write_onnx(result.model, tmp_path / "model.onnx")
    session = runtime.InferenceSession(tmp_path / "model.onnx")
    for rows in (1, 500):
        [cvr] = session.run(None, {name: test.identity[name].to_numpy()[:rows] for name in names})
        np.testing.assert_allclose(cvr, predicted(result, log())[:rows], atol=1e-5)


@pytest.mark.parametrize(
    ("method", "parts"),
    [
        *(("mf", {"delay": name}) for name in presets.options("delay")),
        *(("ipsdef", {"selection": name}) for name in presets.options("selection")),
        ("asips", {"method.pretrain_epochs": 1}),
        ("auto", {}),
    ],
    ids=str,
)
def test_every_correction_trains_it_and_the_seed_alone_decides_the_result(method, parts, tmp_path):
    data, chosen = displays(), recipe(method, **parts)
    other, first = fit(chosen, data, [Trial(seed=1), Trial()], short())
    torch.rand(3)
    state = torch.get_rng_state()
    [again] = fit(chosen, data, [Trial()], short())
    storage.save(again.model, tmp_path / "model")
    stored = storage.load(tmp_path / "model").cvr(data.test.codes)
    assert torch.equal(torch.get_rng_state(), state)
    np.testing.assert_array_equal(stored, predicted(first, data))
    assert (predicted(other, data) != stored).any()
    assert np.corrcoef(stored, data.test.true_cvr)[0, 1] > 0.2


def test_a_fit_with_dropout_resumes_exactly(tmp_path, monkeypatch):
    arguments = recipe("ipsdef"), displays(), [Trial(lr=1e-4)]
    [unbroken] = fit(*arguments, short(4))
    with monkeypatch.context() as patch:
        kill_after(2, patch)
        with pytest.raises(Killed):
            fit(*arguments, short(4, checkpoints=tmp_path))
    kill_after(1, monkeypatch)  # Which a fit that started again would meet.
    assert fit(*arguments, short(4, checkpoints=tmp_path))[0].curves == unbroken.curves


class Normalised(Backbone):
    """It has a trial axis, but also running statistics and a stock layer."""

    def __init__(self, setup):
        super().__init__(setup)
        self.factors = Embedding(setup, 4, std=0.1)
        self.head = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(0.2), nn.Linear(4, 1))

    def forward(self, codes):
        return self.head(self.factors(codes).sum(0)[..., 0]) + self.additive(codes)


class Shaped(nn.Module):
    def __init__(self, sizes, outputs=1, short=0, activation=None):
        super().__init__()
        self.table, self.activation = nn.Embedding(sizes[0] - short, outputs), activation
        self.noise = torch.randn(1)  # Drawn at random, and not in the state.

    def forward(self, codes):
        return (self.activation or torch.neg)(self.table(codes[:, 0])) + self.noise


@pytest.fixture(autouse=True)
def _importable(monkeypatch):
    monkeypatch.setattr("samples.Normalised", Normalised, raising=False)
    monkeypatch.setattr("samples.Shaped", Shaped, raising=False)


@pytest.mark.parametrize(
    "backbone",
    [
        {"_target_": "samples.Normalised"},
        {"_target_": "samples.Shaped", "activation": {"_target_": "torch.nn.Tanh"}},
    ],
)
def test_other_modules_are_stored_as_they_were_validated(backbone, tmp_path):
    data, held_out = log(), log().validation
    for result in fit(recipe("logreg", backbone), data, [Trial(seed=3), Trial(lr=0.01)], short()):
        storage.save(result.model, tmp_path / "model")
        cvr = storage.load(tmp_path / "model").cvr(held_out.codes())
        losses = log_losses(cvr * data.curve.arrived(held_out.elapsed), held_out.converted)
        assert losses.mean() == pytest.approx(result.score, rel=1e-5)


@pytest.mark.parametrize(
    ("backbone", "message"),
    [
        ({"outputs": 2}, r"gives \(3, 2\) for 3 rows"),
        ({"short": 1}, "fails on codes: index out of range"),
        ({"output": 1}, "no setting 'backbone.output'. Did you mean 'outputs'"),
        ({"outputs": "wide"}, "cannot be built with sizes, outputs"),
        ({"_target_": "torch.nn.Flatten"}, "cannot be built with sizes"),
        ({"_target_": "os.system"}, "must derive from Module"),
    ],
)
def test_a_module_that_breaks_the_contract_is_named(backbone, message):
    with pytest.raises(DefcvrError, match=message):
        fit(recipe("logreg", {"_target_": "samples.Shaped"} | backbone), displays(), [Trial()])
