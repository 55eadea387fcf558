"""Which rows `auto`'s pilot and trees learn from, and what each of them is worth."""

from dataclasses import dataclass, replace

import numpy as np

from defcvr.data.dataset import Dataset
from defcvr.data.table import Floats, Table, slices
from defcvr.data.weights import evidence_weights, worth
from defcvr.estimators.additive.paces import fit_paces
from defcvr.estimators.additive.pilot import Pilot
from defcvr.estimators.auto.correction import Correction
from defcvr.estimators.auto.later import Later
from defcvr.estimators.delay_use import DelayUse
from defcvr.estimators.likelihood import Rows
from defcvr.serving.members import DelayModel
from defcvr.system.progress import progress

_OLDEST_WEIGHT = 0.03
"""No click weighs less, since only the old ones show the long delays."""


@dataclass(frozen=True)
class Evidence:
    """The recipe's corrections, as rows and weights.

    Attributes:
        paces: How much of each row's conversion has arrived; None for the data's delay curve. One
            curve for all takes a field that slows conversions for one that lowers their rate.
    """

    delay: DelayUse
    correction: Correction
    paces: DelayModel | None = None

    def with_paces(self, data: Dataset) -> "Evidence":
        if not self.delay.by_fields:
            return self
        with progress("Fitting the delays"):
            return replace(
                self, paces=fit_paces(self._floored(data.train), data.encoder, data.curve)
            )

    @property
    def suits_trees(self) -> bool:
        """Whether `rows` holds all that the user has asked for."""
        return self.delay.is_likelihood and not self.correction.is_given

    def rows(self, data: Dataset) -> Rows:
        """In single precision, as they may be many."""
        table = self._floored(self.delay.rows(data))
        ones = np.broadcast_to(np.float32(1), len(table))
        is_plain = table.weight is None and table.propensity is None
        weight = ones if is_plain else evidence_weights(table).astype(np.float32)
        return Rows(table, self._arrived(data, table) if self.delay.corrects else ones, weight)

    def later(self, replay: Dataset) -> Later:
        table = self._floored(replay.validation)
        return Later(table, self._arrived(replay, table), evidence_weights(table))

    def held_out(self, data: Dataset) -> Rows:
        """The validation rows, with their own weights and no correction of selection."""
        table = replace(data.validation, propensity=None)
        return Rows(table, self._arrived(data, table), worth(table))

    def pilot(self, data: Dataset, start: Pilot | None = None) -> Pilot:
        with progress("Fitting the effects"):
            return Pilot(self.rows(data), data.encoder, not data.unbiased_validation, start)

    def _arrived(self, data: Dataset, table: Table) -> Floats:
        arrived = np.ones(len(table), np.float32)
        for part in slices(len(table)):
            young = part.start + np.flatnonzero(table.elapsed[part] < data.clock.maturity)
            if self.paces is None:
                arrived[young] = data.curve.arrived(table.elapsed[young])
            else:
                arrived[young] = self.paces.arrived(table.codes(young), table.elapsed[young])
        return arrived.clip(1e-9, 1, out=arrived)

    def _floored(self, table: Table) -> Table:
        return replace(table, propensity=self.correction.propensity(table.propensity))


def recency(table: Table, half_life: float) -> Floats:
    """Weights that halve with every `half_life` days of a click's age."""
    weight = np.maximum(0.5 ** (table.elapsed / np.float64(half_life)), _OLDEST_WEIGHT)
    return weight * (weight.sum() / (weight @ weight))  # They add up to their effective number.
