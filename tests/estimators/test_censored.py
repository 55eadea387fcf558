"""The censored likelihood, under every distribution of the delay."""

import math
from functools import cache

import numpy as np
import pytest
import torch
from pytest import approx
from scipy import stats

from defcvr.data.table import Clock
from defcvr.selection import Scored
from defcvr.stacking import Batch
from samples import best_rate, censored, dataset, part, planted

FAMILIES = ["exponential", "weibull", "lognormal", "weibull_mixture", "piecewise", "nodef"]
LOGIT = math.log(0.3 / 0.7)


@cache
def logged(window=math.inf, resolution=0.0, rows=4000, lognormal=False):
    """30% convert within the window, after delays of a mean of about 2 days, over 12 days."""
    random = np.random.default_rng(1)
    truth = stats.lognorm(1, scale=1.2) if lognormal else stats.expon(scale=2)
    delay = truth.ppf(truth.cdf(window + resolution) * random.random(rows))
    elapsed = 12 * (1 - random.random(rows))
    if resolution:
        delay, elapsed = np.floor(delay), np.ceil(elapsed)
    table = censored(random.random(rows) < 0.3, delay, elapsed, window)
    return dataset(table, clock=Clock(window, resolution))


def shaken(name, data):
    """A distribution whose parameters are anywhere but at their start."""
    delay, generator = part("delay", name, data).double(), torch.Generator().manual_seed(0)
    for parameter in delay.parameters():
        parameter.data += 0.15 * torch.randn(parameter.shape, generator=generator)
    return delay


def batch_of(delay, elapsed):
    delay, elapsed = np.broadcast_arrays(np.atleast_1d(delay).astype(float), elapsed)
    batch = Batch.of(censored(~np.isnan(delay), delay, elapsed))
    batch.delay, batch.elapsed = (torch.tensor(v).double()[:, None] for v in (delay, elapsed))
    return batch


def likelihood(model, delay, elapsed):
    batch = batch_of(delay, elapsed)
    logit = torch.full((len(batch.codes), 1), LOGIT, dtype=torch.float64)
    return (-model.loss(logit, batch)).exp().detach().numpy()[:, 0]


def curves(model, time, outputs=None):
    time = torch.tensor(time)[:, None]
    if outputs is None:
        outputs = model.outputs(batch_of(0, 1).codes)
    else:
        outputs = torch.tensor(outputs, dtype=torch.float64)[None, :, None]
    both = model.log_density(outputs, time), model.log_survival(outputs, time)
    return [values.exp().detach().numpy()[:, 0] for values in both]


@pytest.mark.parametrize("name", FAMILIES)
def test_density_and_survival_add_up_to_one(name):
    time = np.geomspace(1e-9, 6, 20_001)
    density, survival = curves(shaken(name, logged()), time)
    arrived = np.cumsum(np.diff(time) * (density[1:] + density[:-1]) / 2)
    assert np.abs(arrived + survival[1:] - 1).max() < 1e-3
    assert curves(shaken(name, logged()), np.array([1e5]))[1] < 1e-9


@pytest.mark.parametrize(
    ("name", "outputs", "reference"),
    [
        ("exponential", [0.4], stats.expon(scale=math.exp(-0.4))),
        ("weibull", [0.4, 0.0], stats.expon(scale=math.exp(-0.4))),
        ("weibull", [0.4, -0.7], stats.weibull_min(math.exp(-0.7), scale=math.exp(-0.4))),
        ("lognormal", [0.4, -0.7], stats.lognorm(math.exp(-0.7), scale=math.exp(0.4))),
        ("weibull_mixture", [0.4] * 3 + [0.0] * 3 + [1, 2, 3], stats.expon(scale=math.exp(-0.4))),
        ("piecewise", [0.4], stats.expon(scale=math.exp(-0.4))),
    ],
)
def test_distributions_agree_with_scipy(name, outputs, reference):
    model, time = part("delay", name, logged()).double(), np.geomspace(0.01, 9, 40)
    if name == "piecewise":
        model.start.zero_()
    density, survival = curves(model, time, outputs)
    assert density == approx(reference.pdf(time))
    assert survival == approx(reference.sf(time))


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("window", [math.inf, 4.0])
@pytest.mark.parametrize("resolution", [0.0, 1.0])
def test_the_chances_of_all_that_could_be_seen_add_up_to_one(name, window, resolution):
    model = shaken(name, logged(window, resolution))
    for elapsed in (1.0, 3.0, 9.0):
        end = min(elapsed, window + resolution)
        if resolution:
            seen = likelihood(model, np.arange(end), elapsed).sum()
        else:
            times = np.geomspace(1e-6, end * (1 - 1e-9), 8001)
            seen = np.trapezoid(likelihood(model, times, elapsed), times)
        assert seen + likelihood(model, np.nan, elapsed)[0] == approx(1, abs=1e-3)
        batch = batch_of(np.nan, elapsed)
        assert 0.3 * model.arrived(batch.codes, batch.elapsed).item() == approx(seen, abs=1e-3)


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("window", [math.inf, 4.0])
def test_on_settled_rows_the_loss_pulls_like_the_cross_entropy(name, window):
    batch = batch_of([1.0, np.nan], window)
    logit = torch.full((2, 1), LOGIT, dtype=torch.float64, requires_grad=True)
    shaken(name, logged(window)).loss(logit, batch).sum().backward()
    assert logit.grad[:, 0].tolist() == approx([0.3 - 1, 0.3])


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("window", [math.inf, 4.0])
@pytest.mark.parametrize("resolution", [0.0, 1.0])
def test_losses_and_gradients_stay_finite_at_the_extremes(name, window, resolution):
    model = part("delay", name, logged(window, resolution))
    delay = np.array([0, 0, min(window, 400), np.nan, np.nan, np.nan, np.nan])
    elapsed = np.array([resolution or 1e-6, 9, 1e4, resolution or 1e-6, 4 - 1e-6, 1e4, np.inf])
    batch = Batch.of(censored(~np.isnan(delay), delay, elapsed))
    for value in (-40.0, 0.0, 40.0):
        logit = torch.full((len(delay), 1), value, requires_grad=True)
        loss = model.loss(logit, batch)
        wanted = [logit, *(p for p in model.parameters() if p.requires_grad)]
        assert all(v.isfinite().all() for v in (loss, *torch.autograd.grad(loss.sum(), wanted)))


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize(("window", "resolution"), [(math.inf, 0.0), (4.0, 0.0), (4.0, 1.0)])
def test_the_planted_cvr_is_recovered(name, window, resolution):
    data = logged(window, resolution, 12_000, name == "lognormal")
    assert data.train.converted.mean() < 0.28
    rate = best_rate(part("delay", name, data, features=False), data.train)
    assert rate == approx(0.3, abs=0.012)


@pytest.mark.parametrize("resolution", [0.0, 1.0])
def test_the_planted_rate_of_arrival_is_recovered_also_from_whole_days(resolution):
    data = logged(math.inf, resolution, 60_000)
    model = part("delay", "exponential", data, features=False)
    assert best_rate(model, data.train) == approx(0.3, abs=0.005)
    assert model.intercept.exp().item() / model.unit == approx(0.5, abs=0.015)


def test_the_posterior_of_a_waiting_row_is_the_e_step():
    data = planted(rows=2000)
    backbone = part("backbone", "logreg", data).start_at(0.3)
    model = part("delay", "exponential", data)
    pending = 0.3 * math.exp(-3 * math.log(2) / model.unit)
    batch = Batch.of(censored(np.array([True, False]), np.ones(2), np.full(2, 3)))
    label = Scored(batch, backbone, model).label[:, 0].tolist()
    assert label == approx([1, pending / (0.7 + pending)], rel=1e-4)
