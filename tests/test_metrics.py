"""The scores, against scikit-learn and torchmetrics."""

import numpy as np
import pytest
import torch
from pytest import approx
from sklearn import metrics as reference
from torchmetrics.retrieval import RetrievalNormalizedDCG, RetrievalRecall

from defcvr.errors import DefcvrError
from defcvr.metrics.bootstrap import bootstrap
from defcvr.metrics.metric import CVRMetrics
from defcvr.metrics.scores import Scoring, pooled_scores, user_scores


def sample(decimals):
    random = np.random.default_rng(0)
    cvr = random.uniform(0.06, 0.6, 600).round(decimals)
    return cvr, random.random(600) < cvr / 2, random.permutation(600) % 60 * 3


@pytest.mark.parametrize("decimals", [1, 12], ids=["ties", "no ties"])
@pytest.mark.parametrize("weighted", [False, True])
def test_pooled_scores(decimals, weighted):
    cvr, label, _ = sample(decimals)
    weight = np.arange(600.0) % 4 if weighted else None
    found = pooled_scores(cvr, label, weight, 10)
    for name, function in {
        "auc": reference.roc_auc_score,
        "pr_auc": reference.average_precision_score,
        "log_loss": reference.log_loss,
        "brier": reference.brier_score_loss,
    }.items():
        assert found[name] == approx(function(label, cvr, sample_weight=weight)), name
    ratio = np.average(cvr, weights=weight) / np.average(label, weights=weight)
    assert found["calibration_ratio"] == approx(ratio)


@pytest.mark.parametrize("decimals", [1, 12], ids=["ties", "no ties"])
def test_user_scores(decimals):
    cvr, label, user = sample(decimals)
    users = [(label[user == u], cvr[user == u]) for u in np.unique(user) if label[user == u].any()]
    found = user_scores(cvr, label, user, 3, "skip")
    assert found["users_without_positive"] == 60 - len(users) > 0
    assert found["user_auc"] == approx(np.mean([reference.roc_auc_score(*u) for u in users]))
    ndcg = [reference.ndcg_score([truth], [score], k=3) for truth, score in users]
    assert found["ndcg@3"] == approx(np.mean(ndcg))


@pytest.mark.parametrize(
    ("convention", "ndcg", "recall"), [("skip", "skip", "skip"), ("paper", "pos", "neg")]
)
def test_both_conventions_for_users_without_a_positive(convention, ndcg, recall):
    cvr, label, user = map(torch.tensor, sample(12))
    metric = CVRMetrics(Scoring(empty_users=convention), top_k=3)
    for rows in (slice(250), slice(250, None)):
        metric.update(cvr[rows], label[rows], user=user[rows])
    found = metric.compute()
    for name, stock in (
        ("ndcg@3", RetrievalNormalizedDCG(ndcg, top_k=3)),
        ("recall@3", RetrievalRecall(recall, top_k=3)),
    ):
        assert found[name].item() == approx(stock(cvr, label, user).item(), abs=1e-6)


def test_a_constant_prediction_gains_nothing_from_the_order_of_rows():
    label = np.arange(10) < 2
    found = user_scores(np.full(10, 0.3), label, np.zeros(10, int), 5, "skip")
    assert (found["user_auc"], found["recall@5"]) == approx((0.5, 0.5))


def test_calibration_error_sees_what_equal_width_bins_would_hide():
    cvr = np.repeat([0.01, 0.03], 100)
    label = np.isin(np.arange(200), [0, 1, 2, 100])
    found = pooled_scores(cvr, label, None, 10)
    assert (found["calibration_ratio"], found["calibration_error"]) == approx((1, 0.02))


def test_undefined_scores_are_left_out_and_certainty_stays_finite():
    found = pooled_scores(np.array([0.0, 1.0]), np.zeros(2, bool), None, 10)
    assert found.keys() == {"log_loss", "brier", "calibration_error"}
    assert np.isfinite(found["log_loss"])


@pytest.mark.parametrize("value", [float("nan"), -0.1, 1.1])
def test_what_is_not_a_probability_is_refused(value):
    with pytest.raises(DefcvrError, match="probabilities"):
        CVRMetrics().update(torch.tensor([value]), torch.tensor([True]))


@pytest.mark.parametrize("rows", [2000, 50_000])
def test_the_bootstrap_interval_of_a_mean(rows):
    values = np.sort(np.random.default_rng(1).normal(size=rows))
    lower, upper = bootstrap(lambda counts: counts @ values / counts.sum(), rows)
    assert lower < values.mean() < upper
    assert upper - lower == approx(2 * 1.96 / rows**0.5, rel=0.2)
