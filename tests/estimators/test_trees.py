"""Boosted trees: what they learn where the truth is known, and the member that holds them."""

import subprocess
import sys
from dataclasses import replace
from functools import cache

import lightgbm
import numpy as np
import pytest
import torch
from scipy.special import expit

import defcvr
from defcvr.config.trial import Trial
from defcvr.data.encoder import FIRST, MISSING, RARE, UNSEEN, Categorical, Encoder, Numeric
from defcvr.data.logs import SyntheticLogSource
from defcvr.data.table import Table
from defcvr.errors import NotApplicableError
from defcvr.estimators.boosted.growing import grow
from defcvr.estimators.likelihood import Rows
from defcvr.serving import storage
from defcvr.serving.members import Additive
from defcvr.serving.onnx_export import write_onnx
from defcvr.serving.predict import PredictSettings, score
from defcvr.serving.predictor import Predictor
from defcvr.serving.trees import Features, Tree, Trees
from samples import predicted, trained

IDS, BINS = 3000, 200
ENCODER = Encoder(
    (Categorical("id", tuple(f"v{at}" for at in range(IDS)), ("rare",)), Numeric("x", (100.0,))),
    fine=(Numeric("x", tuple(np.arange(1.0, BINS).tolist())),),
)


@cache
def log(**settings):
    shape = {"rows": 20_000, "days": 30, "cardinalities": [8, 3], "base_rate": 0.25}
    return SyntheticLogSource.of(shape | settings).load(0)


def table_of(ids, x, converted):
    fields = np.column_stack([ids, FIRST + (x >= FIRST + 100)]).astype(np.int32)
    return replace(Table.final(fields, converted), extra=x[:, None].astype(np.uint8))


@cache
def sample():
    """Thousands of ids. Rare ones and missing numbers convert more; `x` matters above 190."""
    random, count = np.random.default_rng(0), 60_000
    ids = np.where(random.random(count) < 0.1, RARE, FIRST + random.integers(IDS, size=count))
    x = np.where(random.random(count) < 0.1, MISSING, FIRST + random.integers(BINS, size=count))
    logit = 2.0 * (ids == RARE) + 2.0 * (x >= FIRST + 190) + (x == MISSING) + (ids % 7 == 0) - 2
    return table_of(ids, x, random.random(count) < expit(logit))


def grown(table, weight=None, rounds=40, **parameters):
    ones = np.ones(len(table))
    weight = ones if weight is None else weight
    return grow(ENCODER, table, ones, weight, {"learning_rate": 0.2} | parameters, rounds)[0]


@cache
def model():
    biases = Additive(0.1, {(1,): np.arange(5.0) / 10})
    members = grown(sample()).scaled(0.7), biases, grown(sample(), rounds=3, seed=1).scaled(0.3)
    return Predictor(ENCODER, log().curve, members)


@pytest.mark.parametrize(
    ("delay", "least", "most"),
    [
        ("curve", 0.93, 1.07),
        ("fsiw", 0.9, 1.1),
        ("ulc", 0.9, 1.1),
        ("oracle", 0.95, 1.05),
        ("none", 0.6, 0.85),
    ],
)
def test_the_corrections_recover_the_rate(delay, least, most):
    data = log()
    [fit] = trained("lightgbm", data, overrides={"delay": delay})
    cvr = predicted(fit, data)
    assert least < cvr.mean() / data.test.true_cvr.mean() < most
    assert np.corrcoef(cvr, data.test.true_cvr)[0, 1] > 0.85
    assert ("later clicks" in fit.notes[0]) == (delay != "oracle")


def test_propensities_undo_selection():
    """Trees that may not learn the fields cannot undo it by themselves."""
    data, stalled = log(selection=1.0, rows=40_000), [Trial(lr=1e-9)]
    plain, weighted = (
        predicted(
            trained("lightgbm", data, stalled, {"selection": name, "method.rounds": 1})[0], data
        ).mean()
        for name in ("none", "ips")
    )
    truth = data.test.true_cvr.mean()
    assert abs(weighted - truth) < 0.1 * truth < abs(plain - truth)


def test_the_score_is_of_a_fit_that_has_not_seen_the_validation_rows():
    data = log()
    [fit] = trained("lightgbm", data, overrides={"method.rounds": 25})
    train, held = (
        Rows(t, data.curve.arrived(t.elapsed), np.ones(len(t)))
        for t in (data.train, data.validation)
    )
    trees, _ = grow(data.encoder, train.table, train.arrived, train.weight, {}, 25)
    assert fit.score == pytest.approx(held.loss(held.table.apply(trees.logit)), rel=1e-5)
    assert held.loss(held.table.apply(fit.model.logit)) < fit.score - 1e-3
    assert [row["epoch"] for row in fit.curves] == [0, 10, 20, 25]


def test_a_trial_sets_the_rate_the_penalty_and_the_seed():
    trials = [Trial(), Trial(lr=0.005), Trial(weight_decay=1.0), Trial(seed=1)]
    fits = trained("lightgbm", log(), trials, {"method.rounds": 10})
    usual, slow, firm, other = (predicted(fit, log()) for fit in fits)
    assert max(slow.std(), firm.std()) < usual.std() / 3
    assert not np.array_equal(usual, other)


def test_threads_do_not_change_the_trees():
    threads = torch.get_num_threads()
    first, second = (grown(sample(), rounds=5, num_threads=n).dump()[1] for n in (1, 3))
    torch.set_num_threads(threads)
    np.testing.assert_equal(first, second)


def test_a_weight_is_a_number_of_clicks_and_an_offset_is_not_learned():
    ids = FIRST + np.array([0, 0, 1, 1])
    table = table_of(ids, np.full(4, FIRST), np.array([True, False, True, False]))
    weight = np.array([1000.0, 9000, 3000, 7000])
    np.testing.assert_allclose(
        expit(table.apply(grown(table, weight).logit)), [0.1, 0.1, 0.3, 0.3], atol=0.005
    )
    shifted = table.with_columns(offset=np.array([1.0, 1, -1, -1]))
    logit = table.apply(grown(shifted, weight).logit) + shifted.columns["offset"]
    np.testing.assert_allclose(expit(logit), [0.1, 0.1, 0.3, 0.3], atol=0.005)


def test_tails_and_rare_unseen_and_missing_values():
    trees = grown(sample(), num_leaves=4, cat_smooth=100)
    ids = np.array([FIRST, FIRST, FIRST, RARE, UNSEEN])
    x = np.array([FIRST + 188, FIRST + 192, MISSING, FIRST + 50, FIRST + 50])
    usual, tail, missing, rare, unseen = table_of(ids, x, ids > 0).apply(trees.logit)
    np.testing.assert_allclose(np.array([tail, missing, rare]) - usual, [2, 1, 1.8], atol=0.35)
    assert unseen == rare


def test_a_missing_number_that_training_never_met_goes_with_most_rows():
    x = FIRST + np.arange(4000) % BINS
    trees = grown(table_of(np.full(4000, FIRST), x, x < FIRST + 10))
    rows = table_of(np.full(2, FIRST), np.array([MISSING, FIRST]), np.ones(2, bool))
    missing, least = rows.apply(trees.logit)
    assert missing < 0 < least


@pytest.mark.parametrize(("leaves", "rounds"), [(2, 5), (16, 5), (31, 10), (64, 3), (1000, 10)])
def test_the_member_scores_as_lightgbm_does(leaves, rounds):
    """Leaves that fill a word, that take several, and that take several blocks."""
    features, table = Features.of(ENCODER), sample()
    values = features.values(table.wide_codes())
    rows = lightgbm.Dataset(values, table.converted, categorical_feature=[0])
    parameters = {"objective": "binary", "num_leaves": leaves, "verbosity": -1}
    booster = lightgbm.train(parameters, rows, rounds)
    roots = (tree["tree_structure"] for tree in booster.dump_model()["tree_info"])
    member = Trees(features, 0.0, tuple(map(Tree.from_lightgbm, roots)))
    assert max(len(tree.value) for tree in member.trees) == leaves
    expected, codes = booster.predict(values, raw_score=True), table.wide_codes()
    np.testing.assert_allclose(member.logit(codes), expected)
    np.testing.assert_allclose(list(map(member.row_logit, codes[:50].tolist())), expected[:50])


def test_onnx_runtime_matches_a_blend_whose_vocabulary_has_grown(tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    inputs = ENCODER.inputs[0].grown(["later"]), ENCODER.inputs[1]
    storage.save(replace(model(), encoder=replace(ENCODER, inputs=inputs)), tmp_path / "model")
    blend = storage.load(tmp_path / "model")
    ids = np.array(["rare", "later", "new", "", *ENCODER.inputs[0].values], object)
    x = np.append([5.0] * 4, np.resize([np.nan, -1, 0.5, 100, 189.9, 190, 1e9], IDS))
    expected = score(blend, {"id": ids, "x": x}, PredictSettings())["cvr"]
    assert expected[0] == expected[1] == expected[2] != expected[3]
    write_onnx(blend, tmp_path / "model.onnx")
    session = runtime.InferenceSession(tmp_path / "model.onnx")
    for rows in (1, len(ids)):
        [cvr] = session.run(["cvr"], {"id": ids[:rows], "x": x[:rows]})
        np.testing.assert_allclose(cvr, expected[:rows], atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("left", 0, "do not form a tree"),
        ("right", -1000, "do not form a tree"),
        ("feature", 2, "feature that it does not have"),
        ("count", 5000, "wrong type or length"),
        ("categories", 2**31 - 1, "code that its field does not have"),
        ("value", np.inf, "infinite"),
    ],
)
def test_damaged_trees_are_refused(name, value, message):
    description, weights = storage.dump(model())
    weights[f"members.0.{name}"][0] = value
    with pytest.raises(ValueError, match=message):
        storage.restore(description, weights)


def test_predictions_need_no_torch(tmp_path):
    storage.save(model(), tmp_path)
    program = (
        "import sys, defcvr; defcvr.load(sys.argv[1]).predict({'id': ['v1'], 'x': [1.0]});"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program, tmp_path], check=True)


@pytest.mark.parametrize("part", [{"delay": "weibull"}, {"delay": "nndf"}, {"selection": "drjl"}])
def test_parts_that_need_gradient_descent_do_not_apply(part):
    with pytest.raises(NotApplicableError, match="Trees"):
        trained("lightgbm", log(), overrides=part)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("max_dept", 3, "max_depth"),
        ("linear_tree", True, "cannot be changed"),
        ("learning_rate", 0.1, "Set lr"),
        ("cat_smooth", "much", "give a number"),
        ("bagging_fraction", 7, "LightGBM refuses"),
    ],
)
def test_bad_parameters_are_refused(name, value, message):
    with pytest.raises(defcvr.DefcvrError, match=message):
        trained("lightgbm", log(), overrides={"method.parameters": {name: value}})


def test_a_log_without_features_gets_its_rate():
    clicks = defcvr.simulate(rows=5000, base_rate=0.3)
    fitted = defcvr.CVRModel("lightgbm", click_time="clicked_at", conversion_time="bought_at")
    assert fitted.fit(clicks).predict(clicks)[0] == pytest.approx(0.3, abs=0.04)
