"""Small data sets whose truth is planted, and the product's parts built on them."""

import math
from functools import cache

import numpy as np
import torch

from defcvr.config import presets
from defcvr.config.spec import ComponentSpec
from defcvr.config.trainer import TrainerConfig
from defcvr.config.trial import Trial
from defcvr.data.dataset import Dataset
from defcvr.data.encoder import FIRST, Categorical, Encoder
from defcvr.data.logs import SyntheticLogSource
from defcvr.data.ratings import SyntheticSource
from defcvr.data.table import Clock, Table
from defcvr.estimators import FitContext, fit
from defcvr.methods.callbacks.resuming import AtomicCheckpointIO
from defcvr.stacking import Batch, Setup

RATINGS = {"users": 60, "items": 40, "rows": 500, "test_items": 10}
DISPLAYS = {
    "rows": 3000,
    "cardinalities": [8, 5],
    "numeric_features": 0,
    "selection": 1.0,
    "click_rate": 0.4,
    "base_rate": 0.3,
    "window": "10d",
    "mean_delay": 3,
}


@cache
def ratings():
    return SyntheticSource(**RATINGS).load(0)


@cache
def displays():
    """A log with two fields, unclicked rows and mature rows: every part applies to it."""
    return SyntheticLogSource(**DISPLAYS).load(0)


def codes(values):
    return np.asarray(values, np.int32)[:, None] + FIRST


def dataset(train, values=1, clock=None, **rest):
    """`train` as a data set of one field, under which logistic regression is free per value."""
    encoder = Encoder((Categorical("x", tuple(map(str, range(values)))),))
    rest.setdefault("validation", train)
    return Dataset(encoder, clock or Clock(), train, **rest)


def censored(label, delay, elapsed, window=math.inf):
    """What a featureless log shows of these eventual labels and delays."""
    seen = label & (delay < elapsed) & (delay <= window)
    delay = np.where(seen, delay, np.nan).astype(np.float32)
    return Table(codes(np.zeros(len(label))), seen, delay, elapsed.astype(np.float32))


def planted(rate=0.3, mean=2.0, span=21.0, rows=100_000, seed=0):
    """Uniform clicks with exponential delays."""
    random = np.random.default_rng(seed)
    label, delay = random.random(rows) < rate, random.exponential(mean, rows)
    return dataset(censored(label, delay, span * (1 - random.random(rows))))


def part(group, name, data, **settings):
    """The option `name` of a config group, built for `data`."""
    backbone = ComponentSpec.of("backbone", presets.read("backbone", "logreg"))
    setup = Setup(data.encoder, data.curve, [Trial()], backbone)
    return ComponentSpec.of(group, presets.read(group, name) | settings).build(
        torch.nn.Module, setup
    )


def minimise(objective, *parameters):
    optimiser = torch.optim.LBFGS(parameters, max_iter=200, line_search_fn="strong_wolfe")

    def closure():
        optimiser.zero_grad()
        value = objective()
        value.backward()
        return value

    optimiser.step(closure)


def best_rate(delay, table, weight=1.0):
    """The constant CVR at which a delay correction's loss is least, with its own parameters."""
    logit, batch = torch.zeros(1, 1, requires_grad=True), Batch.of(table)

    def risk():
        return (weight * delay.loss(logit.expand(len(table), 1), batch)).double().mean()

    minimise(risk, logit, *delay.parameters())
    return logit.sigmoid().item()


def trained(method, data, trials=None, overrides=None, seed=0, **training):
    training = TrainerConfig(**{"max_epochs": 3} | training)
    return fit(
        presets.load(method, overrides), data, trials or [Trial()], FitContext(training, seed)
    )


def predicted(result, data):
    return result.model.cvr(data.test.codes)


class Killed(Exception):
    pass


def kill_after(epochs, patch):
    save = AtomicCheckpointIO.save_checkpoint

    def save_and_die(plugin, checkpoint, *arguments, **settings):
        save(plugin, checkpoint, *arguments, **settings)
        if checkpoint["epoch"] + 1 == epochs:
            raise Killed

    patch.setattr(AtomicCheckpointIO, "save_checkpoint", save_and_die)
