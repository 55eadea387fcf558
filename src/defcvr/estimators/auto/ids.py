"""How much of an id's effect holds on later clicks.

Customers and products change, and one who went quiet is not among tomorrow's clicks. So effects
that are right for the training rows are a little too strong for the next ones.
"""

from dataclasses import replace

import numpy as np

from defcvr.estimators.auto.later import Later
from defcvr.serving.members import Additive
from defcvr.serving.predictor import Predictor

_LEAST_VALUES = 200
"""A field with more values counts as an id."""
_USUAL, _SPREAD = 0.85, 0.1
"""The prior of the share that holds. On real logs of purchases, 0.6 to 0.8 did best."""


def lasting_share(model: Predictor, later: Later) -> float:
    """By regression on clicks that the `model`, whose biases come first, has not seen."""
    rest = with_ids_scaled(model, 0).logit(later.codes)
    ids = model.logit(later.codes) - rest
    if np.ptp(ids) < 1e-4:
        return 1.0
    share = later.slopes([rest, ids], np.array([1, _USUAL]), np.full(2, _SPREAD))[1]
    return float(np.clip(share, 0, 1))


def with_ids_scaled(model: Predictor, share: float) -> Predictor:
    """The model with the biases of its ids, and of their pairs, times `share`."""
    if share == 1:
        return model
    biases, *others = model.members
    assert isinstance(biases, Additive)
    tables = {
        fields: table * share if max(table.shape) > _LEAST_VALUES else table
        for fields, table in biases.tables.items()
    }
    return replace(model, members=(replace(biases, tables=tables), *others))
