"""Setting a model's level: the intercept that makes its mean prediction right."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from defcvr.data.table import Codes, Flags, Floats
from defcvr.serving.predictor import Predictor

_INTERCEPT = "backbone.linear.intercept"


def matching_offset(logit: Tensor, label: Tensor) -> Tensor:
    """For each trial, the constant that makes the mean prediction equal the mean label."""
    offset = torch.zeros_like(logit[0])
    for _ in range(12):
        cvr = (logit + offset).sigmoid()
        offset += ((label * 1.0 - cvr).sum(0) / (cvr * (1 - cvr)).sum(0)).clamp(-1, 1)
    return offset


def with_mean(model: Predictor, codes: Codes, label: Flags | Floats) -> Predictor:
    logit = torch.from_numpy(model.logit(codes))[:, None]
    offset = np.float32(matching_offset(logit, torch.tensor(label)[:, None]).item())
    return replace(model, weights=model.weights | {_INTERCEPT: model.weights[_INTERCEPT] + offset})
