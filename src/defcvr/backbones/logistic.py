"""Logistic regression."""

import torch
from torch import Tensor

from defcvr.backbones.base import Backbone
from defcvr.stacking import Embedding, Setup

_PRIME, _SPREAD, _MIX = 2_147_483_647, 1_103_515_245, 1_597_334_677
"""The hash of the crosses is part of the stored model format. No product reaches 2 ** 63."""


class LogisticRegression(Backbone):
    """A weight for each code and, if the encoder asks for crosses, for each hashed pair of codes.

    There are many more crosses than codes, and `factor_penalty` applies to them.
    """

    pairs: Tensor
    factor_penalty = 25.0

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        fields, bits = len(setup.encoder.sizes), setup.encoder.cross_bits
        self.register_buffer("pairs", torch.triu_indices(fields, fields, 1), persistent=False)
        self.crosses = None
        if bits and fields > 1:
            count = fields * (fields - 1) // 2
            self.crosses = Embedding(setup, factor=True, sizes=[2**bits], per_row=count)

    def forward(self, codes: Tensor) -> Tensor:
        assert self.linear is not None
        logit = self.linear(codes)
        if self.crosses is None:
            return logit
        token = codes.T + self.linear.effects.offsets[: len(self.linear.sizes)] + 1
        token = token * _SPREAD % _PRIME
        token = (token * token + token * _MIX) % _PRIME
        product = token.index_select(0, self.pairs[0]) * token.index_select(0, self.pairs[1])
        # The middle bits of a product depend on all the low bits of both factors.
        bucket = (product >> 16) & (self.crosses.sizes[0] - 1)
        return logit + self.crosses(bucket.T).sum(0)
