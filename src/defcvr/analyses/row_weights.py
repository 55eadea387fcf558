"""FSIW and IPS row weights, for those who train a model of their own."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from defcvr.config import presets
from defcvr.data.logs import ClickLog
from defcvr.data.table import Floats
from defcvr.data.weights import describe_weights
from defcvr.delays import FSIW, Delay, Ignored
from defcvr.errors import DefcvrError
from defcvr.experiments.experiment import Experiment
from defcvr.methods import Method
from defcvr.selection import IPS, SNIPS, Selection


def row_weights(log: ClickLog, config: Mapping[str, Any]) -> dict[str, Floats]:
    """For each of `log.clicks()`: `converted`, each correction's weight, and `weight`.

    `weight` is the product of those and the user's own. A click that came after the end of
    observation has no label, and weighs 0.
    """
    experiment = Experiment.of(log.source, config)
    recipe = experiment.recipe
    delay, selection = recipe.delay.resolve(Delay), recipe.selection.resolve(Selection)
    weighting = delay in (FSIW, Ignored) and selection in (IPS, SNIPS, Selection)
    if not weighting or (delay, selection) == (Ignored, Selection):
        raise DefcvrError(
            f"method={recipe.name} with these parts does not work by row weights. Use "
            "method=logreg_fsiw for the delay, with selection=ips for selection bias too; "
            "delay=none leaves only the latter."
        )
    clicks = log.clicks()
    followed = np.flatnonzero(clicks.elapsed > 0)
    data = replace(log.load(experiment.seed), train=clicks.take(followed), eventual=None)
    method = Method.for_data(recipe, data, [presets.trial_of(config)])
    table, weights = method.prepare(data), {}
    if delay is FSIW:
        weights["fsiw_weight"] = table.columns["fsiw_weight"]
    if table.propensity is not None:
        weights["ips_weight"] = method.selection.share / table.propensity
    for name, values in weights.items():
        weights[name] = np.zeros(len(clicks), values.dtype)
        weights[name][followed] = values
    own = log.snapshot.weight
    product = np.prod([*weights.values()], 0) * (1 if own is None else own)
    return {"converted": clicks.converted.astype(np.int8), **weights, "weight": product}


def describe(weight: Floats) -> str:
    low, high, worth = describe_weights("", weight).values()
    return (
        f"The weights run from {low:.3g} to {high:.3g}, and leave the worth of {worth:,.0f} of "
        f"{len(weight):,} rows."
    )
