"""Backbones that are sums of dot products."""

from collections.abc import Sequence

import torch
from torch import Tensor

from defcvr.backbones.base import Backbone, require_two_fields
from defcvr.config.settings import Count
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
    precision = 1.5

    def __init__(self, setup: Setup, *, dim: Count, biases: bool) -> None:
        require_two_fields(setup, "MF", "fm")
        super().__init__(setup, dim=dim, biases=biases)

    @classmethod
    def usual(cls, rows: int, sizes: Sequence[int]) -> tuple[float, float]:
        # A factor leaves 0 once a singular value of the residuals exceeds its prior precision.
        # Noise alone reaches about half this sum, so the precision is set a little under that.
        noise = sum((rows / size) ** 0.5 for size in sizes[:2])
        # Each user is in few batches, however many there are, so the rate falls less than usual.
        return min(max(round(8 / rows**0.5, 2), 0.04), 0.1), noise / 3 / cls.precision


class FFM(Backbone):
    """Field-aware FM: a code has separate factors for each field that it is paired with."""

    factors: Embedding
    others: Tensor

    def __init__(self, setup: Setup, *, dim: Count) -> None:
        super().__init__(setup)
        fields = len(setup.encoder.sizes)
        self.factors = Embedding(setup, fields, dim, std=0.1 / fields**0.5, factor=True)
        others = 1 - torch.eye(fields)
        self.register_buffer("others", others[:, None, :, None, None], persistent=False)

    def forward(self, codes: Tensor) -> Tensor:
        factors = self.factors(codes)  # (field, row, partner, dim, trial)
        partners = factors.detach().transpose(0, 2).contiguous() * self.others
        # This counts each pair twice but differentiates one side only, which halves the backward
        # pass: the gradient is right as it is, and only the value has to be halved.
        twice = (factors * partners).sum(0).flatten(1, 2).sum(1)
        return twice - twice.detach() / 2 + self.additive(codes)
