"""Asymmetric tri-training (Saito 2020)."""

import torch
from torch import Tensor, nn

from defcvr.backbones import Backbone
from defcvr.config.recipe import Recipe
from defcvr.config.settings import Count, Proportion
from defcvr.data.dataset import Dataset
from defcvr.data.table import Table
from defcvr.delays import cross_entropy
from defcvr.methods.base import Method
from defcvr.selection import Scored
from defcvr.selection.base import require_unobserved
from defcvr.stacking import Batch, Setup


def agreed(first: Tensor, second: Tensor, tolerance: float) -> Tensor:
    """Where two teachers' probabilities are close enough to be trusted."""
    return (first - second).abs() <= tolerance


class TriTraining(Method):
    """Two teachers learn with the selection correction, and the CVR model without it. Then all
    three learn the first teacher's predictions on random pairs, where the teachers agree.
    """

    def __init__(
        self, stack: Setup, recipe: Recipe, *, pretrain_epochs: Count, tolerance: Proportion
    ) -> None:
        super().__init__(stack, recipe)
        self.warm_up, self.tolerance = pretrain_epochs, tolerance
        self.teachers = nn.ModuleList(recipe.backbone.build(Backbone, stack) for _ in range(2))

    @property
    def samples_unobserved(self) -> bool:
        return True

    def prepare(self, data: Dataset) -> Table:
        require_unobserved(data, "Tri-training")
        return super().prepare(data)

    def risk(self, batch: Batch, epoch: int) -> Tensor:
        if epoch < self.warm_up:
            risk = batch.mean(Scored(batch, self.backbone, self.delay).loss)
            for teacher in self.teachers:
                assert isinstance(teacher, Backbone)
                risk = risk + self.selection.risk(Scored(batch, teacher, self.delay))
            return risk
        assert batch.unobserved is not None
        observed = round(self.selection.share * len(batch.unobserved))
        codes = torch.cat([batch.codes[:observed], batch.unobserved[observed:]])
        logits = torch.stack([model(codes) for model in (*self.teachers, self.backbone)])
        first, second = logits[:2].detach().sigmoid()
        kept = agreed(first, second, self.tolerance)
        return (cross_entropy(logits, first).sum(0) * kept).sum(0) / kept.sum(0).clamp(min=1)
