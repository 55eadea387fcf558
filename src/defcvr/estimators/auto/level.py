"""Setting a model's level: the intercept that makes its mean prediction right."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from defcvr.data.dataset import Dataset
from defcvr.data.table import Codes, Flags, Floats
from defcvr.data.weights import worth
from defcvr.serving.members import Additive
from defcvr.serving.predictor import Predictor

_MOST_ROWS = 200_000
_LARGE = 0.05
"""The share of the later clicks from which a new value counts as a launch."""
_TRUSTED = 0.5
"""Of the shortfall. The rest is real change, which the level follows by itself."""


def matching_offset(logit: Tensor, label: Tensor) -> Tensor:
    """For each trial, the constant that makes the mean prediction equal the mean label."""
    offset = torch.zeros_like(logit[0])
    for _ in range(12):  # Newton's method, in steps of at most 1.
        cvr = (logit + offset).sigmoid()
        offset += ((label * 1.0 - cvr).sum(0) / (cvr * (1 - cvr)).sum(0)).clamp(-1, 1)
    return offset


def with_mean(model: Predictor, codes: Codes, label: Flags | Floats) -> Predictor:
    """The model plus a constant, so that its mean prediction for these rows is the mean label."""
    offset = matching_offset(torch.from_numpy(model.logit(codes)), torch.tensor(label))
    return replace(model, members=(*model.members, Additive(offset.item())))


def shortfall(then: Predictor, now: Predictor, replay: Dataset) -> float:
    """How many times higher a model rates clicks once it has trained on them; at least 1.

    The effects of ids fit their own rows' luck, and the mean of a convex function rises with that
    spread. So a level that is right on the training rows is too low on new ones. `then` has not
    seen the replay's later clicks, and `now` has; the earlier clicks cancel their intercepts.
    """
    earlier, later = (
        table.take(table.sample(min(len(table), _MOST_ROWS)))
        for table in (replay.train, replay.validation)
    )
    # A large new campaign is no sample of the values that will be new next.
    usual = np.ones(len(later), bool)
    for before, after in zip(earlier.codes().T, later.codes().T, strict=True):
        share = np.bincount(after, worth(later)) / worth(later).sum()
        known = np.bincount(before, minlength=len(share))[: len(share)] > 0
        usual &= (known | (share < _LARGE))[after]
    if not usual.any():
        return 1.0
    old, new = (
        worth(table) @ now.cvr(table.wide_codes()) / (worth(table) @ then.cvr(table.wide_codes()))
        for table in (earlier, later.take(np.flatnonzero(usual)))
    )
    return max(float(new / old), 1.0) ** _TRUSTED
