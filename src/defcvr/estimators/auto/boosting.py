"""How `auto` grows its trees: first until the later clicks gain no more, then alike on all rows."""

import math
from dataclasses import dataclass, replace

import numpy as np

from defcvr.estimators.additive.pilot import Pilot
from defcvr.estimators.auto.evidence import recency
from defcvr.estimators.auto.later import Later
from defcvr.estimators.boosted.growing import grow
from defcvr.estimators.likelihood import Rows
from defcvr.serving.trees import Trees
from defcvr.system.threads import thread_count

_PARAMETERS = {
    # Small trees of varied features: in a blend they need only add what is not additive.
    "num_leaves": 15,
    "feature_fraction_bynode": 0.5,
    # Ids are the other member's strength, so a split on one needs many rows behind it.
    "lambda_l2": 30.0,
    "cat_smooth": 100.0,
    "cat_l2": 100.0,
    "max_cat_threshold": 64,
    "min_data_per_group": 200,
    "feature_fraction": 1.0,
}
_LEAST_RATE, _MOST_RATE, _AMPLE = 0.1, 0.3, 5_000
"""Small steps only guard against noise. So where the rows hold more than ample information, the
rate grows with its square root."""
_LEAST_WAY, _MOST_WAY, _PATIENCE = 2.5, 40, 2.5
"""In rounds times the rate. With less than the least, a few lucky splits would decide."""


@dataclass(frozen=True)
class Boosting:
    """The settings of the trees.

    Attributes:
        half_life: Of a click's weight, in days; None if all weigh the same.
    """

    seed: int
    rate: float
    half_life: float | None

    @classmethod
    def of(cls, pilot: Pilot, seed: int, half_life: float | None) -> "Boosting":
        rate = _LEAST_RATE * math.sqrt(pilot.information / _AMPLE)
        return cls(seed, float(np.clip(rate, _LEAST_RATE, _MOST_RATE)), half_life)

    def trees(self, pilot: Pilot, rows: Rows, until: Later | int) -> Trees:
        """For so many rounds, or for as many as serve the later clicks best."""
        if self.half_life:
            rows = replace(rows, weight=rows.weight * recency(rows.table, self.half_life))
        weight = rows.weight * pilot.clump_weights(rows)
        parameters = _PARAMETERS | {"learning_rate": self.rate, "seed": self.seed % 2**31}
        given = pilot.encoder, rows.table, rows.arrived, weight, parameters
        least, most, patience = (
            round(way / self.rate) for way in (_LEAST_WAY, _MOST_WAY, _PATIENCE)
        )
        # `auto` has other work for the rest. LightGBM's threads spin while they wait for each
        # other, so it is five times slower if one of them has to share its core.
        threads = max(thread_count() // 2, 1)
        if isinstance(until, int):
            trees = grow(*given, until, threads=threads)[0]
        else:
            trees = grow(*given, most, until, patience, least, threads)[0]
        # Each tree closes a share of a gap, so even a certain effect is left a little short.
        return trees.scaled(1 / (1 - (1 - self.rate) ** max(len(trees.trees), least)))
