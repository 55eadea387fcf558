"""From trained torch modules to the NumPy parts that equal them, so that scoring needs no torch.

It goes by a module's stored form, so it needs no torch itself. Only our own classes have a stored
`name`. A subclass may compute anything, so it stays a network.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from defcvr.data.curve import DelayCurve
from defcvr.data.table import Floats
from defcvr.serving.factors import Factors
from defcvr.serving.hazards import ProportionalHazards
from defcvr.serving.members import Additive, Arrays, Member
from defcvr.serving.predictor import Predictor
from defcvr.serving.vectors import FieldVectors

BIASES = "linear.intercept", "linear.effects.weight"
"""The names of a backbone's intercept and biases among its weights."""


def in_numpy(model: Predictor) -> Predictor:
    """The same model, with each network that has a NumPy form replaced by it."""
    members: list[Member] = []
    for member in model.members:
        members += (member.kind == "backbone" and numpy_members(*member.dump())) or [member]
    delay = model.delay
    if delay and delay.kind == "censored":
        delay = numpy_delay(*delay.dump(), model.curve) or delay
    return replace(model, members=tuple(members), delay=delay)


def numpy_members(stored: Mapping[str, Any], weights: Arrays) -> list[Member]:
    """Those whose sum is a stored `BackboneNetwork`; none if it needs torch."""
    name = stored["backbone"].get("name")
    if name == "logreg" and not (stored["cross_bits"] and len(stored["sizes"]) > 1):
        return [biases_of(stored, weights)]
    if name not in ("fm", "mf"):
        return []
    vectors = _vectors(weights["factors.weight"], stored)
    factors = Factors(vectors, stored["scale"] / stored["copies"])
    has_biases = stored["biases"] and stored["backbone"]["settings"].get("biases", True)
    return [biases_of(stored, weights), factors] if has_biases else [factors]


def biases_of(stored: Mapping[str, Any], weights: Arrays) -> Additive:
    """The intercept and the biases of a stored `BackboneNetwork`."""
    intercept, effects = (stored["scale"] * weights[name].mean(-1) for name in BIASES)
    sizes, pairs = tuple(stored["sizes"]), tuple(map(tuple, stored["pairs"]))
    if effects.shape != (sum(sizes) + sum(sizes[a] * sizes[b] for a, b in pairs),):
        raise ValueError(f"the biases do not fit fields of the sizes {[*sizes]}")
    return Additive.from_vector(float(intercept), effects, sizes, pairs)


def numpy_delay(
    stored: Mapping[str, Any], weights: Arrays, curve: DelayCurve
) -> ProportionalHazards | None:
    """What equals a stored `DelayNetwork`; None if it needs torch."""
    name, settings = stored["delay"].get("name"), stored["delay"]["settings"]
    if name not in ("piecewise", "exponential"):
        return None
    edges: Floats = np.zeros(1)
    hazard = np.exp(weights["intercept"], dtype=np.float64)
    if name == "exponential":  # Its unit of time is the median delay.
        hazard = hazard / curve.quantile(0.5)
    else:
        edges, start, learned = curve.hazard_bins(settings["bins"])
        hazard = hazard * start[:, None] * np.exp(weights["shift"] * learned[:, None])
    effects = _vectors(weights["head.effects.weight"], stored) if settings["features"] else None
    return ProportionalHazards(edges, hazard, effects, curve.clock.maturity)


def _vectors(weight: np.ndarray, stored: Mapping[str, Any]) -> FieldVectors:
    """The copies' vectors end to end."""
    return FieldVectors(weight.reshape(len(weight), -1), tuple(stored["sizes"]))
