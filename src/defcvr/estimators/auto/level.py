"""Setting a model's level: the intercept that makes its mean prediction right."""

from dataclasses import replace
from typing import Any

import numpy as np

from defcvr.data.table import Floats
from defcvr.serving.members import Additive
from defcvr.serving.predictor import Predictor


def matching_offset(logit: Floats, mean: float) -> Any:
    """For each column of logits, the constant that gives its predictions this mean."""
    offset = np.zeros_like(logit[0])
    for _ in range(12):  # Newton's method, in steps of at most 1.
        cvr = (1 + np.tanh((logit + offset) / 2)) / 2
        step = np.clip((mean - cvr.mean(0)) / ((cvr * (1 - cvr)).mean(0) + 1e-30), -1, 1)
        offset = offset + step
        if np.abs(step).max() < 1e-4:
            break
    return offset


def with_mean(model: Predictor, logit: Floats, mean: float) -> Predictor:
    """The model plus a constant, so that the rows for which it gave `logit` get this mean."""
    offset = Additive(float(matching_offset(logit, mean)))
    return replace(model, members=(*model.members, offset))
