"""A proportional-hazards model of the delay, in NumPy."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from defcvr.data.curve import DelayCurve
from defcvr.data.encoder import Encoder
from defcvr.data.table import Codes, Floats
from defcvr.serving.members import Arrays, DelayModel
from defcvr.serving.vectors import FieldVectors

MOST_EFFECT = 80.0
"""Within this, `exp` is neither 0 nor infinite in single precision."""


@dataclass(frozen=True)
class ProportionalHazards(DelayModel):
    """`arrived(t) = F(min(t, maturity)) / F(maturity)`, averaged over copies of the model.

    `F(t) = 1 - exp(-H(t) exp(sum of the row's effects))`, and `H` integrates the baseline hazard.

    Attributes:
        edges: In days, where each bin starts. The first starts at 0, and the last has no end.
        hazard: `(bins, copies)`: the baseline per day, which is constant within a bin.
        effects: A number for each copy, or None if the delay does not depend on the fields.
        maturity: The clock's; infinite if there is no window.
    """

    kind = "proportional_hazards"
    edges: Floats
    hazard: Floats
    effects: FieldVectors | None
    maturity: float

    @property
    def columns(self) -> Mapping[int, int]:
        return self.effects.columns if self.effects else {}

    def arrived(self, codes: Codes, elapsed: Floats) -> Floats:
        time = np.fmax(elapsed, 0, dtype=np.float64).clip(max=self.maturity)
        shares, whole = np.empty(len(codes)), self.cumulative(np.array([self.maturity]))
        for part in self.effects.batches(len(codes)) if self.effects else [slice(None)]:
            effect = self.effects.sum(self.effects.index(codes[part])) if self.effects else 0.0
            pace = -np.exp(np.clip(effect, -MOST_EFFECT, MOST_EFFECT))
            by_copy = np.expm1(self.cumulative(time[part]) * pace) / np.expm1(whole * pace)
            shares[part] = np.einsum("ij->i", by_copy) / by_copy.shape[1]
        return shares

    @cached_property
    def at_edges(self) -> Floats:
        """`H` where each bin starts."""
        steps = self.hazard[:-1] * np.diff(self.edges)[:, None]
        return np.pad(steps.cumsum(0), ((1, 0), (0, 0)))

    def cumulative(self, time: Floats) -> Floats:
        """`H`, of the shape `(times, copies)`."""
        at = np.searchsorted(self.edges[1:], time, side="right")
        within = time - self.edges.take(at)
        return self.at_edges.take(at, 0) + self.hazard.take(at, 0) * within[:, None]

    def dump(self) -> tuple[dict[str, Any], Arrays]:
        arrays: Arrays = {"edges": self.edges, "hazard": self.hazard}
        if self.effects:
            arrays["effects"] = self.effects.table
        return {"sizes": self.effects and self.effects.sizes}, arrays

    @classmethod
    def restore(
        cls, stored: Mapping[str, Any], arrays: Arrays, encoder: Encoder, curve: DelayCurve
    ) -> Self:
        edges, hazard, effects = arrays["edges"], arrays["hazard"], None
        if stored["sizes"] is not None or "effects" in arrays:
            effects = FieldVectors.checked(arrays["effects"], stored["sizes"], encoder)
        copies = (effects.table if effects else hazard).shape[-1]
        if edges.ndim != 1 or hazard.shape != (len(edges), copies) or not hazard.size:
            raise ValueError("the delay needs a hazard for each bin and copy")
        if not (edges[0] == 0 and np.isfinite(edges).all() and (np.diff(edges) > 0).all()):
            raise ValueError("the delay's bins do not ascend from 0")
        if not (np.isfinite(hazard) & (hazard > 0)).all():
            raise ValueError("a hazard of the delay is infinite, or not above 0")
        return cls(edges, hazard, effects, curve.clock.maturity)
