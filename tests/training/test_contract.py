"""What every preset, every pairing of corrections and every backbone must do."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from defcvr.config import presets
from defcvr.config.spec import ComponentSpec
from defcvr.config.trial import Trial
from defcvr.methods import CVRDataModule, Method
from defcvr.serving import storage
from samples import displays, predicted, ratings, trained

SOURCES = {"ratings": ratings, "displays": displays}
CASES = [
    *(("displays", name, ()) for name in presets.options("method")),
    *(("ratings", name, ()) for name in ("auto", "counting", "asips", "ipsdef", "drjldef")),
    *(
        ("ratings", "mf", (("selection", selection), ("delay", delay)))
        for selection in presets.options("selection")
        for delay in ("none", "weibull", "fsiw")
    ),
    *(("displays", "drjldef", (("backbone", name),)) for name in presets.options("backbone")),
    ("displays", "drjl", (("delay", "oracle"),)),
]
TRIAL = Trial(seed=1, lr=0.05, weight_decay=1e-3)


@pytest.fixture(params=CASES, ids=lambda c: "-".join([*c[:2], *dict(c[2]).values()]))
def case(request):
    return request.param


def run(case, trials, data=None):
    source, method, parts = case
    return trained(method, data or SOURCES[source](), trials, dict(parts), max_epochs=8, patience=1)


@cache
def solo(case):
    [result] = run(case, [TRIAL])
    return result


def test_it_trains_to_probabilities_and_its_model_reloads(case, tmp_path):
    data, result = SOURCES[case[0]](), solo(case)
    cvr = predicted(result, data)
    assert ((cvr > 0) & (cvr < 1)).all()
    assert np.isfinite([*result.facts.values()]).all()
    assert np.corrcoef(cvr, data.test.true_cvr)[0, 1] > 0.2
    storage.save(result.model, tmp_path / "model")
    np.testing.assert_array_equal(storage.load(tmp_path / "model").cvr(data.test.codes), cvr)


def test_the_same_seed_gives_the_same_predictions_whatever_the_test_labels(case):
    data = SOURCES[case[0]]()
    changed = replace(data, test=replace(data.test, label=~data.test.label, true_cvr=None))
    if ("delay", "oracle") not in case[2]:
        changed = replace(changed, eventual=~data.eventual)
    [again] = run(case, [TRIAL], changed)
    np.testing.assert_array_equal(predicted(again, data), predicted(solo(case), data))


def test_a_stacked_trial_equals_its_solo_fit_beside_trials_that_stop_or_diverge(case):
    data = SOURCES[case[0]]()
    stalled, diverging = Trial(seed=2, lr=1e-12), Trial(lr=1e37, weight_decay=1e30)
    first, broken, result, _ = run(case, [stalled, diverging, TRIAL, Trial(seed=1, lr=0.01)])
    np.testing.assert_allclose(predicted(result, data), predicted(solo(case), data), atol=2e-4)
    assert len(result.curves) == len(solo(case).curves)
    assert not first.failed
    if case[1] not in ("counting", "auto", "lightgbm"):
        assert "Lower lr" in broken.outcome


def test_a_batch_without_a_conversion_has_a_finite_loss_and_gradient(case):
    data, recipe = SOURCES[case[0]](), presets.load(case[1], dict(case[2]))
    if case[1] in (
        "auto",
        "counting",
        "lightgbm",
    ):  # These are no modules, but their parts make one.
        recipe = replace(recipe, method=ComponentSpec("method", "defcvr.methods.Method"))
    method, datamodule = Method.for_data(recipe, data, [TRIAL]), CVRDataModule(data)
    table = method.prepare(data)
    datamodule.train_on(table.take(np.flatnonzero(~table.converted)), method.samples_unobserved)
    batch = next(datamodule.batches(0))
    risk = method.risk(batch, 0)
    risk.sum().backward()
    assert risk.isfinite().all()
    gradients = [p.grad.to_dense() for p in method.parameters() if p.grad is not None]
    assert gradients
    assert all(gradient.isfinite().all() for gradient in gradients)
