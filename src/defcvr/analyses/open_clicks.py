"""A snapshot under the cohort model: what its open clicks will still bring, group by group."""

from dataclasses import replace

import numpy as np

from defcvr.cohorts.clicks import Clicks, RowModel
from defcvr.cohorts.model import CohortModel
from defcvr.cohorts.pending import Pending
from defcvr.data.pipeline.snapshot import Snapshot
from defcvr.data.table import Clock, Floats, Index, Table
from defcvr.data.weights import worth


def logged_clicks(
    table: Table, clock: Clock, earlier: Table | None, model: RowModel | None = None
) -> Clicks:
    """Without their propensities: an analysis is about the clicks that were logged."""
    earlier = None if earlier is None else replace(earlier, propensity=None)
    return Clicks.of(replace(table, propensity=None), clock, earlier, model)


def featureless_table(snapshot: Snapshot) -> Table:
    return snapshot.train_table(np.empty((len(snapshot.train), 0), np.int32))


def featureless_cohorts(snapshot: Snapshot) -> CohortModel | None:
    """The fit with one rate and one delay curve for all clicks; None if none has converted."""
    if not snapshot.converted.any():
        return None
    earlier = snapshot.earlier_table(np.empty((len(snapshot.earlier_sample), 0), np.int32))
    return CohortModel(logged_clicks(featureless_table(snapshot), snapshot.clock, earlier))


class OpenClicks:
    """The clicks before the cut-off whose labels are not final.

    Args:
        table: The snapshot's training rows, all of them, which `cohorts` was fitted to.
        field: The one whose values the totals will be grouped by; None for dates.
    """

    def __init__(
        self, snapshot: Snapshot, table: Table, cohorts: CohortModel, field: int | None = None
    ) -> None:
        self.snapshot, self.cohorts, self._by_field = snapshot, cohorts, field is not None
        self._rows = rows = np.flatnonzero(table.elapsed < snapshot.clock.maturity)
        weight, fitted = worth(replace(table, propensity=None)), cohorts.clicks
        earlier = np.zeros(len(rows), bool)
        young = Clicks.scored(table.take(rows), fitted.curve, weight[rows], fitted.model, earlier)
        self._pending = Pending(cohorts, young, field)
        # What one click of evidence counts for in the log's own weights.
        self._unit = 1.0 if table.weight is None else table.weight.sum(dtype=float) / weight.sum()

    def to_come(self) -> Floats:
        """For each of the snapshot's training rows, in the log's own weights."""
        weight, due = self.snapshot.tempered_weight, np.zeros(len(self.snapshot.train))
        due[self._rows] = self._pending.chance
        return due if weight is None else due * weight

    def totals(self, group: Index, groups: int) -> tuple[dict[str, np.ndarray], dict[str, float]]:
        """Clicks and conversions, with the bounds of the final ones: by group, and of all."""
        weight, converted = self.snapshot.weight, self.snapshot.converted
        observed = np.bincount(
            group[converted], None if weight is None else weight[converted], groups
        )
        columns = {
            "clicks": np.bincount(group, weight, groups),
            "observed": observed,
            "expected": observed + np.bincount(group, self.to_come(), groups),
        }
        total = {name: column.sum().item() for name, column in columns.items()}
        bounds, whole = self._pending.intervals(group[self._rows], groups, self._by_field)
        for at, name in enumerate(("lower", "upper")):
            columns[name] = observed + self._unit * bounds[at]
            total[name] = float(total["observed"] + self._unit * whole[at])
        return columns, total
