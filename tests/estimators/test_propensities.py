from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
from pytest import approx

from defcvr.data.encoder import FIRST
from defcvr.data.logs import SyntheticLogSource
from defcvr.data.table import Table
from defcvr.errors import NotApplicableError
from defcvr.selection.propensities import estimate
from defcvr.stacking import Batch
from samples import best_rate, censored, codes, dataset, displays, part, ratings


@dataclass
class Hidden:
    values: np.ndarray
    share: float

    def sample(self, random, count):
        return codes(random.choice(self.values, count))


def ignoring(table):
    return np.ones(len(table))


def allowing(data):
    return part("delay", "exponential", data).share_arrived


def test_naive_bayes_weights_add_up_to_the_population_and_give_the_prior():
    data = ratings()
    weight = 1 / estimate("naive_bayes", data, ignoring, 1)
    assert weight.sum() == approx(60 * 40)
    prior = data.validation.converted.mean()
    assert np.average(data.train.converted, weights=weight) == approx(prior)


def test_logistic_propensities_recover_planted_ones():
    random, truth = np.random.default_rng(0), np.array([0.01, 0.03, 0.1, 0.4])
    value = random.integers(4, size=400_000)
    observed = random.random(len(value)) < truth[value]
    table = censored(*np.ones((1, observed.sum()), bool), *np.outer([1, 2], observed[observed]))
    table = replace(table, store=codes(value[observed]))
    data = dataset(table, 4, unobserved=Hidden(value[~observed], 1 - observed.mean()))
    found = estimate("logistic", data, ignoring, 1)
    assert found == approx(truth[value[observed]], rel=0.07)


def test_popularity_recovers_exposure_that_depends_on_the_item_alone():
    data, users = ratings(), 60
    truth = np.arange(1, 41) / 60
    item = np.repeat(np.arange(40), np.round(users * truth).astype(int))
    pairs = np.column_stack([np.zeros_like(item), item]).astype(np.int32) + FIRST
    data = replace(
        data,
        train=Table.final(pairs, item % 2 == 0),
        unobserved=Hidden(item, 1 - len(item) / (users * 40)),
    )
    assert estimate("popularity", data, ignoring, 1) == approx(truth[item])
    assert (1 / estimate("popularity", data, ignoring, 0.5)).sum() == approx(users * 40)


@pytest.fixture(scope="module")
def selected():
    """40% convert, a positive is three times as likely to be observed, and a fifth are late."""
    random, rows = np.random.default_rng(0), 200_000
    label = random.random(rows) < 0.4
    delay, elapsed = random.exponential(1, rows), 5 * (1 - random.random(rows))
    observed = random.random(rows) < np.where(label, 0.6, 0.2)
    whole = censored(label, delay, elapsed)
    return whole, dataset(
        whole.take(np.flatnonzero(observed)),
        validation=Table.final(whole.codes(), label),
        unbiased_validation=True,
        unobserved=Hidden(np.zeros(1), 1 - observed.mean()),
    )


@pytest.mark.parametrize(("allowing_for_delay", "expected"), [(True, 0.40), (False, 0.52)])
def test_naive_bayes_on_censored_labels_would_correct_the_delay_twice(
    selected, allowing_for_delay, expected
):
    data = selected[1]
    table = part("selection", "ips", data).prepare(
        data, allowing(data) if allowing_for_delay else ignoring
    )
    delay = part("delay", "exponential", data, features=False)
    rate = best_rate(delay, table, 1 / torch.tensor(table.propensity)[:, None])
    assert rate == approx(expected, abs=0.01)


def test_with_true_propensities_ips_def_expects_the_loss_of_the_population(selected):
    whole, data = selected
    table, delay = data.train, part("delay", "exponential", data, features=False)
    late = 0.4 * np.exp(-table.elapsed)
    truth = np.where(table.converted, 0.6, (late * 0.6 + 0.6 * 0.2) / (late + 0.6))
    assert estimate("naive_bayes", data, allowing(data), 1) == approx(truth, rel=0.03)

    def losses(rows):
        return delay.loss(torch.full((len(rows), 1), -1.0), Batch.of(rows)).detach().numpy()[:, 0]

    assert (losses(table) / truth).sum() / len(whole) == approx(losses(whole).mean(), rel=0.01)


def test_auto_takes_the_best_propensities_that_the_data_supports():
    rated, shown = ratings(), displays()
    assert estimate("auto", rated, allowing(rated), 1) == approx(
        estimate("naive_bayes", rated, allowing(rated), 1)
    )
    assert estimate("auto", shown, allowing(shown), 1) is shown.train.propensity
    unlogged = replace(shown, train=replace(shown.train, propensity=None))
    found = estimate("auto", unlogged, allowing(unlogged), 1)
    assert np.corrcoef(found, shown.train.propensity)[0, 1] > 0.9


@pytest.mark.parametrize("estimator", ["auto", "naive_bayes", "logistic", "popularity", "given"])
def test_a_plain_log_supports_no_propensity(estimator):
    with pytest.raises(NotApplicableError):
        estimate(estimator, SyntheticLogSource(rows=500).load(0), ignoring, 1)


def test_the_floor_caps_the_weights_and_is_reported():
    selection = part("selection", "ips", displays(), floor=0.8)
    table = selection.prepare(displays(), ignoring)
    floored = displays().train.propensity < 0.8 * selection.share
    assert selection.facts["train/floored_propensities"] == floored.sum() > 0
    assert selection.facts["train/ips_weight_max"] == approx(1 / 0.8)
    assert table.propensity[~floored] == approx(displays().train.propensity[~floored])
