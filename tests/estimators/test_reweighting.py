"""FSIW, ULC and nnDF, and the counterfactual deadline behind them."""

import numpy as np
import pytest
import torch
from pytest import approx

from defcvr.data.earlier import EarlierCutoff, choose_deadline
from defcvr.data.table import Clock
from defcvr.delays import FSIW
from defcvr.errors import NotApplicableError
from defcvr.stacking import Batch
from samples import best_rate, censored, dataset, displays, part, planted, predicted, trained

IDEAL = -0.3 * np.log(0.45) - 0.7 * np.log(0.55)
"""The expected loss of predicting 45% where 30% convert."""


@pytest.mark.parametrize("name", ["fsiw", "ulc"])
@pytest.mark.parametrize("arrived", [0.05, 0.5, 1.0])
def test_true_weights_and_labels_give_the_ideal_expected_loss(name, arrived):
    negative = 0.7 / (1 - 0.3 * arrived)
    table = censored(np.array([True, False]), np.zeros(2), np.ones(2)).with_columns(
        fsiw_weight=np.array([1 / arrived, negative]), corrected_label=np.array([1, 1 - negative])
    )
    logit = torch.full((2, 1), 0.45).logit()
    loss = part("delay", name, planted(rows=500)).loss(logit, Batch.of(table))[:, 0].numpy()
    assert loss @ [0.3 * arrived, 1 - 0.3 * arrived] == approx(IDEAL, rel=1e-5)


@pytest.mark.parametrize(("mean", "naive", "weighted"), [(2, 0.272, 0.300), (4, 0.243, 0.291)])
@pytest.mark.parametrize("name", ["fsiw", "ulc"])
def test_estimated_weights_remove_the_bias_of_delays_within_the_deadline(
    name, mean, naive, weighted
):
    data = planted(mean=mean, rows=200_000)
    assert data.train.converted.mean() == approx(naive, abs=0.002)
    model = part("delay", name, data, deadline=7)
    table = model.prepare(data.train)
    assert best_rate(model, table) == approx(weighted, abs=0.005)
    if name == "fsiw":
        assert table.columns["fsiw_weight"].mean() == approx(1, abs=0.015)
        assert 0.5 * len(table) < model.facts["train/fsiw_weight_ess"] < len(table)


@pytest.mark.parametrize(("divisor", "expected"), [("all", 0.300), ("kept", 0.325)])
def test_nndf_over_corrects_with_the_published_divisor(divisor, expected):
    random, rows = np.random.default_rng(0), 200_000
    label, delay = random.random(rows) < 0.3, random.uniform(0, 7, rows)
    data = dataset(censored(label, delay, 21 * (1 - random.random(rows))))
    model = part("delay", "nndf", data, deadline=7, divisor=divisor)
    assert best_rate(model, model.prepare(data.train)) == approx(expected, abs=0.003)


def test_nndf_does_not_let_the_negatives_risk_fall_below_zero():
    table = censored(np.array([True, False]), np.zeros(2), np.ones(2))
    batch = Batch.of(table.with_columns(corrected_label=np.array([2, 0])))
    logit = torch.tensor([[3.0, -3.0], [0.0, 0.0]])
    risk = part("delay", "nndf", planted(rows=500)).loss(logit, batch).sum(0)
    soft = [np.log1p(np.exp(value)) for value in (-3, 3, 0)]
    assert risk.tolist() == approx([2 * soft[0], 2 * soft[1] + soft[2] - soft[0]], rel=1e-5)


def test_the_replay_keeps_old_rows_and_misses_what_converted_since():
    delay, elapsed = np.array([0, 2, 3, np.nan, 0, 1]), np.array([8, 8, 8, 8, 5, 6])
    data = dataset(censored(~np.isnan(delay), delay, elapsed), clock=Clock(30, 1))
    replay = EarlierCutoff.of(data.train, data.curve, 5)
    assert replay.kept.tolist() == [True, True, True, True, False, True]
    assert replay.missed.tolist() == [False, False, True, False, False, True]
    with pytest.raises(NotApplicableError, match=r"shorter delay\.deadline"):
        EarlierCutoff.of(data.train, data.curve, 8)


def test_the_default_deadline_grows_with_the_delay():
    short, long = (
        choose_deadline(data.curve, data.train.elapsed)
        for data in (planted(mean=mean, rows=20_000) for mean in (0.3, 3))
    )
    assert 0.3 < short < 3 < long < 21


def test_unit_weights_reproduce_the_plain_ffm(monkeypatch):
    data = displays()
    monkeypatch.setattr(FSIW, "corrects", False)  # So that both start at the same intercept.
    monkeypatch.setattr(
        FSIW, "prepare", lambda _, table: table.with_columns(fsiw_weight=np.ones(len(table)))
    )
    [plain], [weighted] = trained("ffm", data), trained("ffm_fsiw", data)
    np.testing.assert_array_equal(predicted(plain, data), predicted(weighted, data))
