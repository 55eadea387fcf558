"""Trees beside the shrunken model: how much of each."""

from dataclasses import dataclass, replace

import numpy as np

from defcvr.data.dataset import Dataset
from defcvr.estimators.auto.later import Later
from defcvr.estimators.auto.level import with_mean
from defcvr.serving.predictor import Predictor
from defcvr.serving.trees import Trees

_SCALE_SPREAD, _SHARE_SPREAD = 0.1, 0.25
"""The prior standard deviations of the logit's scale around 1, and of the trees' share."""
_LARGEST_SHARE = 0.75
"""One stretch of later clicks never justifies dropping the member that knows the ids."""
_GROWN = 0.8
"""Trees whose logit has this slope on the other member's start with an equal share."""
_NOTICED = 0.1
"""A smaller share of trees is not worth their time, nor a smaller change of scale its noise."""
_MATCHED_ROWS = 20_000
"""Enough to match two close models' means. The cohort model then sets the level on all rows."""


@dataclass(frozen=True)
class Blend:
    """`logit = scale * A + share * (T - A)`, of the shrunken model `A` and the trees `T`."""

    scale: float = 1.0
    share: float = 0.0

    @classmethod
    def judged(cls, model: Predictor, trees: Trees, later: Later, least_gain: float) -> "Blend":
        """By regression on clicks that neither has seen, from the prior of equal shares.

        The trees are left out unless they save the share `least_gain` of the loss.
        """
        first, second = model.logit(later.codes), trees.logit(later.codes)
        slope = np.cov(first, second, bias=True)[0, 1] / (first.var() + 1e-9)
        # Trees that do worse than a constant have only learned luck, and must earn any share.
        useful = later.loss(second) < later.loss(later.intercept())
        means = np.array([1, 0.5 * useful * np.clip(slope / _GROWN, 0, 1)])
        spreads = np.array([_SCALE_SPREAD, _SHARE_SPREAD])
        scale, share = later.slopes([first, second - first], means, spreads).tolist()
        if share >= _NOTICED and trees.trees:
            scale = min(max(scale, share), 1.0)
            share = min(share, _LARGEST_SHARE * scale)
            blended = later.loss(scale * first + share * (second - first))
            if 1 - blended / later.loss(first) >= least_gain:
                return cls(scale, share)
        [scale] = later.slopes([first], means[:1], spreads[:1]).tolist()
        return cls(max(scale, 0.0)) if scale < 1 - _NOTICED else cls()

    def of(self, model: Predictor, trees: Trees | None, data: Dataset) -> Predictor:
        """The blended model, with the mean that `model` has on the training rows."""
        if self == Blend():
            return model
        members = [member.scaled(self.scale - self.share) for member in model.members]
        if trees and self.share:
            members.append(trees.scaled(self.share))
        blended, table = replace(model, members=tuple(members)), data.train
        codes = table.wide_codes(table.sample(min(len(table), _MATCHED_ROWS)))
        return with_mean(blended, blended.logit(codes), float(model.cvr(codes).mean()))
