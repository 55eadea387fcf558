"""Estimates of the chance that each training row was observed."""

from typing import Annotated

import numpy as np
import torch

from defcvr.data.dataset import Dataset
from defcvr.data.table import Floats
from defcvr.delays import cross_entropy
from defcvr.errors import NotApplicableError
from defcvr.parts import Part
from defcvr.selection.base import require_unobserved
from defcvr.settings import one_of
from defcvr.stacking import Linear, Setup
from defcvr.stacking.batch import as_tensor
from defcvr.trial import Trial

Estimator = Annotated[str, one_of("auto", "naive_bayes", "logistic", "popularity", "given")]


def estimate(estimator: str, data: Dataset, censored: bool, power: float) -> Floats:
    """`auto` takes naive Bayes if there is a random sample, else given ones, else logistic."""
    if estimator == "naive_bayes" or (estimator == "auto" and data.unbiased_validation):
        return naive_bayes(data, censored)
    if estimator == "popularity":
        return popularity(data, power)
    if estimator != "logistic" and data.train.propensity is not None:
        return data.train.propensity
    if estimator == "logistic" or (estimator == "auto" and data.unobserved is not None):
        return logistic(data)
    raise NotApplicableError(
        "This selection correction needs propensities, and the data has none. Name their column "
        "with dataset.propensity, give unclicked rows with dataset.clicked, or use selection=none."
    )


def random_rate(data: Dataset) -> float:
    """The positive rate of the held-out random sample."""
    if not data.unbiased_validation:
        raise NotApplicableError(
            "This needs the positive rate of a random sample of the population, which a click log "
            "lacks. Use selection=ips, with dataset.propensity or dataset.clicked."
        )
    rate = float(data.validation.converted.mean())
    if not 0 < rate < 1:
        raise NotApplicableError(
            "The held-out random ratings all have the same label, so they give no prior. "
            "Raise dataset.validation_share."
        )
    return rate


def naive_bayes(data: Dataset, censored: bool) -> Floats:
    """`P(o | y) = P(y | o) P(o) / P(y)`, which lets selection depend on the outcome.

    If `censored`, `y` is the label as seen after the row's elapsed time, in the population as in
    the log: `P(y = 1) = rate * F(elapsed)`. Comparing the log's censored rate with the random
    sample's final one would undo the delay, which the loss then undoes again.
    """
    table, prior = data.train, random_rate(data)
    arrived = data.curve.arrived(table.elapsed) if censored else np.ones(len(table))
    rate = min(table.converted.sum() / arrived.sum(), 1 - 1 / len(table))
    ratio = np.where(table.converted, rate / prior, (1 - rate * arrived) / (1 - prior * arrived))
    return _observed_share(data) * ratio


def popularity(data: Dataset, power: float) -> Floats:
    """The item's count to a power, scaled so that the inverses add up to the population."""
    if not data.unbiased_validation:
        raise NotApplicableError("Popularity propensities need ratings, with a user and an item.")
    item = data.train.codes()[:, 1]
    relative = np.bincount(item)[item] ** float(power)
    return relative * _observed_share(data) * (1 / relative).mean()


def logistic(data: Dataset) -> Floats:
    """Logistic regression of observed against sampled unobserved rows, with a unit normal prior."""
    require_unobserved(data, "A logistic propensity")
    assert data.unobserved is not None
    table, share = data.train, _observed_share(data)
    count = max(len(table), min(4 * len(table), 1_000_000))
    unobserved = data.unobserved.sample(np.random.default_rng(0), count)
    codes = as_tensor(np.concatenate([table.codes(), unobserved]))
    label = (torch.arange(len(codes)) < len(table))[:, None]
    model = Linear(Setup(data.encoder, data.curve, [Trial()], Part("backbone", "")))
    optimiser = torch.optim.LBFGS(model.parameters(), max_iter=200, line_search_fn="strong_wolfe")

    def objective() -> torch.Tensor:
        optimiser.zero_grad()
        loss = cross_entropy(model(codes), label).sum() + model.effects.weight.square().sum() / 2
        loss.backward()
        return loss

    optimiser.step(objective)
    sampling_rate = count / (len(table) * (1 / share - 1))
    with torch.no_grad():
        return (model(codes[: len(table)])[:, 0] + np.log(sampling_rate)).sigmoid().numpy()


def _observed_share(data: Dataset) -> float:
    assert data.unobserved is not None
    return 1 - data.unobserved.share
