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

    hash_keys: Tensor
    factor_penalty = 25.0

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        fields, bits = len(setup.encoder.sizes), setup.encoder.cross_bits
        self.crosses = None
        if bits and fields > 1:
            count = fields * (fields - 1) // 2
            self.crosses = Embedding(setup, factor=True, sizes=[2**bits], per_row=count)
            keys = torch.tensor(setup.encoder.hash_keys)[:, None]
            self.register_buffer("hash_keys", keys, persistent=False)

    def forward(self, codes: Tensor) -> Tensor:
        logit = self.additive(codes)
        if self.crosses is None:
            return logit  # type: ignore[return-value]
        token = codes.T + self.hash_keys + 1
        token = token * _SPREAD % _PRIME
        token = (token * token + token * _MIX) % _PRIME
        # Tabulation hashing: the few codes get the arithmetic, and the many pairs only an XOR.
        token = (token % self.crosses.sizes[0]).int()
        bucket = torch.cat([token[at] ^ token[at + 1 :] for at in range(len(token) - 1)])
        return logit + self.crosses.total(bucket.T)
