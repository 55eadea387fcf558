"""The embeddings of a factorisation machine as a member, in NumPy."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from defcvr.data.curve import DelayCurve
from defcvr.data.encoder import Encoder
from defcvr.data.table import Codes, Floats
from defcvr.serving.members import Arrays, Member
from defcvr.serving.vectors import FieldVectors


@dataclass(frozen=True)
class Factors(Member):
    """`scale * sum over the pairs of fields i < j of dot(v_i, v_j)`, for the row's `vectors`.

    The mean of several machines is one with their vectors end to end, and a smaller `scale`.
    """

    kind = "factors"
    vectors: FieldVectors
    scale: float = 1.0

    @property
    def columns(self) -> Mapping[int, int]:
        return self.vectors.columns

    @cached_property
    def squares(self) -> Floats:
        """Each vector's `dot(v, v)`. The pairs' sum is half of `dot(sum, sum)` less the row's."""
        return np.einsum("ij,ij->i", self.vectors.table, self.vectors.table, dtype=np.float64)

    def logit(self, codes: Codes) -> Floats:
        twice = np.empty(len(codes))
        for part in self.vectors.batches(len(codes)):
            index = self.vectors.index(codes[part])
            total = self.vectors.sum(index).astype(np.float64)
            twice[part] = np.einsum("ij,ij->i", total, total) - self.squares.take(index).sum(0)
        return self.scale / 2 * twice

    def row_logit(self, codes: Sequence[int]) -> float:
        index = self.vectors.starts + np.array(codes[: len(self.vectors.sizes)])
        total = self.vectors.sum(index).astype(np.float64)
        return self.scale / 2 * (float(total.dot(total)) - sum(self.squares.take(index).tolist()))

    def scaled(self, factor: float) -> Self:
        return replace(self, scale=factor * self.scale)

    def dump(self) -> tuple[dict[str, Any], Arrays]:
        return {"sizes": self.vectors.sizes, "scale": self.scale}, {"vectors": self.vectors.table}

    @classmethod
    def restore(
        cls, stored: Mapping[str, Any], arrays: Arrays, encoder: Encoder, curve: DelayCurve
    ) -> Self:
        vectors = FieldVectors.checked(arrays["vectors"], stored["sizes"], encoder)
        return cls(vectors, float(stored["scale"]))
