"""Backbones with hidden layers. Each adds its network's output to an intercept and biases."""

import torch
from torch import Tensor, nn

from defcvr.backbones.base import Backbone, require_two_fields
from defcvr.config.settings import Count
from defcvr.stacking import Dense, Embedding, Setup, Tower, pairwise


def _side_by_side(factors: Tensor) -> Tensor:
    """From `(fields, rows, dim, trials)` to `(trials, rows, fields * dim)`."""
    return factors.permute(3, 1, 0, 2).flatten(2)


class MLP(Backbone):
    """ReLU layers over the fields' embeddings."""

    factors: Embedding
    lr = 0.04

    def __init__(self, setup: Setup, *, dim: Count, hidden: list[Count]) -> None:
        super().__init__(setup)
        self.factors = Embedding(setup, dim, std=0.05, factor=True)
        self.tower = Tower(setup, len(setup.encoder.sizes) * dim, hidden)

    def forward(self, codes: Tensor) -> Tensor:
        return self.tower(_side_by_side(self.factors(codes))) + self.additive(codes)


class NCF(MLP):
    """Neural collaborative filtering (NeuMF): an MLP beside a weighted dot product."""

    side_features = False
    lr = 0.05
    precision = 2.0

    def __init__(self, setup: Setup, *, dim: Count, hidden: list[Count]) -> None:
        require_two_fields(setup, "NCF", "dcnv2")
        super().__init__(setup, dim=dim, hidden=hidden)
        self.product_factors = Embedding(setup, dim, std=0.1, factor=True)
        self.product_weight = setup.parameter(dim)

    def forward(self, codes: Tensor) -> Tensor:
        products = pairwise(self.product_factors(codes))
        return super().forward(codes) + (products * (1 + self.product_weight)).sum(1)


class DCNv2(MLP):
    """Deep and cross network, stacked: `x <- x0 * (W x + b) + x` `depth` times, then the MLP."""

    def __init__(self, setup: Setup, *, dim: Count, hidden: list[Count], depth: Count) -> None:
        super().__init__(setup, dim=dim, hidden=hidden)
        width = len(setup.encoder.sizes) * dim
        self.crosses = nn.ModuleList(Dense(setup, width, width) for _ in range(depth))

    def forward(self, codes: Tensor) -> Tensor:
        values = first = _side_by_side(self.factors(codes))
        for cross in self.crosses:
            values = torch.addcmul(values, first, cross(values))
        return self.tower(values) + self.additive(codes)
