"""Whole methods, at their defaults, against the true CVR of simulated data."""

import numpy as np
import pytest

from defcvr.checks import known_truth, simulation
from defcvr.data.logs import SyntheticLogSource
from defcvr.data.ratings import CoatSource, Injection, SyntheticSource
from defcvr.delays import FSIW
from defcvr.errors import DefcvrError
from logs.log_samples import truth
from ratings.rating_files import coat_files, write_folder
from samples import predicted, trained

RATINGS = simulation()
LOG = SyntheticLogSource(rows=150_000, mean_delay=11)


@pytest.mark.parametrize("method", ["ipsdef", "drjldef"])
def test_def_with_estimated_propensities_is_unbiased_under_both_biases(method):
    verdict = known_truth(method, RATINGS)
    assert verdict.unbiased, verdict


@pytest.mark.parametrize(
    ("method", "overrides", "low", "high"),
    [
        ("mf", {}, 1.15, 1.4),
        ("dfm_exp", {}, 1.8, 2.3),
        ("ips", {"selection.propensity": "given"}, 0.55, 0.75),
    ],
)
def test_correcting_one_bias_or_neither_misses(method, overrides, low, high):
    verdict = known_truth(method, RATINGS, overrides=overrides, seeds=1)
    assert low < verdict.ratio < high
    assert not verdict.unbiased


def test_without_either_bias_the_naive_model_is_right():
    assert known_truth("mf", simulation(delay=False, selection=False), seeds=3).unbiased


def test_estimated_fsiw_weights_mend_a_model_that_is_a_fifth_too_low():
    assert known_truth("logreg", LOG).ratio < 0.8
    verdict = known_truth("logreg_fsiw", LOG)
    assert verdict.unbiased, verdict


def test_true_fsiw_weights_match_the_oracle(monkeypatch):
    data = LOG.load(0)
    cvr, arrived = truth(LOG, data.train.rows)
    weight = np.where(data.train.converted, 1 / arrived, (1 - cvr) / (1 - cvr * arrived))
    assert weight.mean() == pytest.approx(1, abs=0.01)
    monkeypatch.setattr(FSIW, "prepare", lambda _, table: table.with_columns(fsiw_weight=weight))
    # Both run to their optimum, so that where each happens to stop plays no part.
    settings = {"batch_size": len(data.train), "stopping": "none", "max_epochs": 80}
    oracle, weighted = (
        predicted(trained("logreg", data, overrides={"delay": delay}, **settings)[0], data)
        for delay in ("oracle", "fsiw")
    )
    assert weighted.mean() == pytest.approx(oracle.mean(), rel=0.015)
    assert np.corrcoef(weighted, oracle)[0, 1] > 0.98


def test_the_check_needs_a_known_truth_and_sound_settings(tmp_path):
    with pytest.raises(DefcvrError, match="true CVR is known"):
        known_truth("mf", CoatSource(path=str(write_folder(tmp_path, coat_files()))))
    with pytest.raises(DefcvrError, match="seeds=0"):
        known_truth("mf", RATINGS, seeds=0)


@pytest.mark.parametrize("method", ["ipsdef", "drjldef"])
def test_def_stays_near_the_truth_when_its_delay_family_cannot_fit(method):
    source = SyntheticSource(
        users=600,
        items=120,
        rows=15_000,
        validation_share=0.5,
        delay=Injection(distribution="weibull", mislabel_ratio=0.4),
    )
    verdict = known_truth(method, source, seeds=2, tolerance=0.25)
    assert verdict.unbiased, verdict
