"""Backbones that are sums of dot products."""

import torch
from torch import Tensor

from defcvr.backbones.base import Backbone, require_two_fields
from defcvr.settings import Count
from defcvr.stacking import Embedding, Setup, pairwise


class FM(Backbone):
    """Factorisation machine: biases, plus the dot product of each pair of fields' factors."""

    factors: Embedding

    def __init__(self, setup: Setup, *, dim: Count, biases: bool = True) -> None:
        super().__init__(setup, biases=biases)
        std = 0.1 / max(len(setup.encoder.sizes) - 1, 1) ** 0.5
        self.factors = Embedding(setup, dim, std=std, factor=True)

    def forward(self, codes: Tensor) -> Tensor:
        return pairwise(self.factors(codes)).sum(1) + self.additive(codes)


class MF(FM):
    """Matrix factorisation: an FM on a user and an item. Without `biases`, the bare dot product."""

    side_features = False
    lr = 0.1
    precision = 1.5
    factor_penalty = 2.0

    def __init__(self, setup: Setup, *, dim: Count, biases: bool) -> None:
        require_two_fields(setup, "MF", "fm")
        super().__init__(setup, dim=dim, biases=biases)


class FFM(Backbone):
    """Field-aware FM: a code has separate factors for each field that it is paired with."""

    factors: Embedding
    above: Tensor

    def __init__(self, setup: Setup, *, dim: Count) -> None:
        super().__init__(setup)
        fields = len(setup.encoder.sizes)
        self.factors = Embedding(setup, fields, dim, std=0.1 / fields**0.5, factor=True)
        above = torch.ones(fields, fields).triu(1)
        self.register_buffer("above", above[:, None, :, None, None], persistent=False)

    def forward(self, codes: Tensor) -> Tensor:
        factors = self.factors(codes)  # (field, row, partner, dim, trial)
        products = factors * self.above * factors.transpose(0, 2)
        return products.sum(0).flatten(1, 2).sum(1) + self.additive(codes)
