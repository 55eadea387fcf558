"""The split, the injected delays, the unrated pairs and the synthetic ratings."""

import numpy as np
import pytest
from pytest import approx
from scipy import special, stats

from defcvr.data.encoder import FIRST
from defcvr.data.ratings import Injection, SyntheticSource
from defcvr.errors import DefcvrError
from samples import RATINGS, ratings


def injected(**settings):
    random = np.random.default_rng(0)
    user, item, label = *random.integers(300, size=(2, 40_000)), random.random(40_000) < 0.5
    seen = Injection(**settings).censor(user, item, label, random)
    return seen, label, 1 - seen.converted.sum() / label.sum()


def test_clicks_are_uniform_in_the_period_and_only_earlier_conversions_are_seen():
    seen, label, hidden = injected(period=3, sigma=0)
    assert stats.kstest(seen.elapsed, stats.uniform(0, 3).cdf).pvalue > 0.01
    assert (seen.converted == (seen.delay < seen.elapsed)).all()
    assert not (seen.converted & ~label).any()
    assert hidden == approx((1 - np.exp(-3)) / 3, abs=0.01)


@pytest.mark.parametrize("distribution", ["exponential", "weibull", "lognormal"])
@pytest.mark.parametrize("ratio", [0.1, 0.3])
def test_the_period_is_solved_for_a_mislabel_ratio(distribution, ratio):
    seen, _, hidden = injected(distribution=distribution, mislabel_ratio=ratio)
    assert hidden == approx(ratio, abs=1e-3)
    if distribution == "exponential":  # The paper's periods.
        assert seen.period == approx({0.1: 9.7, 0.3: 3.2}[ratio], rel=0.1)


@pytest.mark.parametrize(
    ("distribution", "reference"),
    [
        ("exponential", stats.expon()),
        ("weibull", stats.weibull_min(2, scale=1 / special.gamma(1.5))),
        ("lognormal", stats.lognorm(1, scale=np.exp(-0.5))),
    ],
)
def test_each_shape_has_mean_one_until_features_move_it(distribution, reference):
    assert reference.mean() == approx(1)
    for sigma in (0, 0.5):
        seen = injected(distribution=distribution, period=1e7, sigma=sigma)[0]
        fits = stats.kstest(seen.delay[seen.converted], reference.cdf).pvalue > 0.01
        assert fits == (sigma == 0)


def test_without_delays_every_label_is_final():
    seen, _, hidden = injected(distribution="none")
    assert hidden == 0
    assert (seen.elapsed >= seen.clock.maturity).all()


def test_the_seed_draws_a_split_by_user_and_the_delays():
    source = SyntheticSource(**RATINGS)
    first, again, other = source.load(0), source.load(0), source.load(1)
    held, tested = set(first.validation.codes()[:, 0]), set(first.test.codes[:, 0])
    assert (len(held), len(tested), held & tested) == (6, 54, set())
    assert set(again.validation.codes()[:, 0]) == held != set(other.validation.codes()[:, 0])
    assert (again.train.elapsed == first.train.elapsed).all()
    assert (other.train.elapsed != first.train.elapsed).all()
    assert (other.eventual == first.eventual).all()


def test_unrated_pairs_are_sampled_uniformly_and_never_a_rated_one():
    data = ratings()

    def counts(codes):
        return np.bincount((codes[:, 0] - FIRST) * 40 + codes[:, 1] - FIRST, minlength=2400)

    rated = counts(data.train.codes()) > 0
    drawn = counts(data.unobserved.sample(np.random.default_rng(0), 100_000))
    assert ((drawn == 0) == rated).all()
    assert stats.chisquare(drawn[~rated]).pvalue > 0.01
    assert data.unobserved.share == approx(1 - rated.mean())


def test_synthetic_propensities_and_rates_are_the_true_ones():
    data = SyntheticSource(rows=100_000, test_items=100).load(0)
    weight, truth = 1 / data.train.propensity, data.test.true_cvr
    assert len(data.train) == approx(100_000, rel=0.02)
    assert weight.sum() == approx(2000 * 300, rel=0.02)
    assert np.average(data.eventual, weights=weight) == approx(truth.mean(), rel=0.02)
    assert data.eventual.mean() > 1.5 * truth.mean()
    high = truth > 0.4
    assert data.test.label[high].mean() == approx(truth[high].mean(), abs=0.01)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rows": 2000}, "at most"),
        ({"test_items": 41}, "cannot exceed"),
        ({"users": 10**12}, "GB of memory"),
        ({"delay": {"period": 1e-9}}, "hide every positive"),
        ({"delay": {"period": 2, "mislabel_ratio": 0.2}}, "not both"),
    ],
)
def test_impossible_settings_are_refused(settings, message):
    with pytest.raises(DefcvrError, match=message):
        SyntheticSource.of(RATINGS | settings).load(0)
