"""A snapshot under the cohort model: what its open clicks will still bring, group by group."""

from collections.abc import Iterator
from dataclasses import replace
from statistics import NormalDist

import numpy as np

from defcvr.cohorts.clicks import Clicks, RowModel
from defcvr.cohorts.model import CohortModel
from defcvr.cohorts.pending import TAILS, CountBounds, Pending
from defcvr.data.logs.counts import CountsSnapshot
from defcvr.data.pipeline.snapshot import Snapshot
from defcvr.data.table import Clock, Floats, Index, Table, sums
from defcvr.data.weights import worth

Columns = dict[str, np.ndarray]


def logged_clicks(
    table: Table, clock: Clock, earlier: Table | None, model: RowModel | None = None
) -> Clicks:
    """Without their propensities: an analysis is about the clicks that were logged."""
    if earlier is not None:
        factors = {name: np.ones(len(earlier)) for name in table.columns.keys() - earlier.columns}
        earlier = replace(earlier.with_columns(**factors), propensity=None)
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

    Attributes:
        rows: The positions of the open clicks in `table`, and in the order of `pending`.
        unit: What one click of evidence counts for in the log's own weights.
    """

    def __init__(
        self, snapshot: Snapshot, table: Table, cohorts: CohortModel, field: int | None = None
    ) -> None:
        self.snapshot, self.table, self.cohorts, self.field = snapshot, table, cohorts, field
        self.rows = rows = np.flatnonzero(table.elapsed < snapshot.clock.maturity)
        self._weight = weight = worth(replace(table, propensity=None))
        self.pending = Pending(cohorts, self.scored(rows), field)
        self.unit = 1.0 if table.weight is None else table.weight.sum(dtype=float) / weight.sum()

    def scored(self, rows: Index) -> Clicks:
        """Any rows of `table`, under the row model."""
        fitted, earlier = self.cohorts.clicks, np.zeros(len(rows), bool)
        table, weight = self.table.take(rows), self._weight[rows]
        return Clicks.scored(table, fitted.curve, weight, fitted.model, earlier)

    def draws(self, group: Index, groups: int) -> Iterator[Floats]:
        """`Pending.draws`, in units of evidence, from the group of each of `table`'s rows."""
        return self.pending.draws(group[self.rows], groups, self.field is not None)

    def maturity(self, group: Index, groups: int) -> Floats:
        """The share of each group's conversions that is due by now, going by its clicks' ages."""
        ahead = sums(group[self.rows], self._weight[self.rows] * (1 - self.pending.arrived), groups)
        return 1 - ahead / np.maximum(sums(group, self._weight, groups), 1e-300)

    def to_come(self) -> Floats:
        """For each of the snapshot's training rows, in the log's own weights."""
        weight, due = self.snapshot.tempered_weight, np.zeros(len(self.snapshot.train))
        due[self.rows] = self.pending.chance
        return due if weight is None else due * weight

    def revisions(self, role: str, group: Index, groups: int) -> Floats:
        """The standard deviation of what reports to come will take from each group's counts."""
        if not isinstance(self.snapshot, CountsSnapshot):
            return np.zeros(groups)
        return np.sqrt(sums(group, self.snapshot.revisions[role], groups))

    def counts(self, group: Index, groups: int) -> Columns:
        """Clicks, and conversions so far and in the end: of each group, and last of all."""
        weight, converted = self.snapshot.weight, self.snapshot.converted
        observed = np.bincount(
            group[converted], None if weight is None else weight[converted], groups
        )
        columns = {
            "clicks": np.bincount(group, weight, groups),
            "observed": observed,
            "expected": observed + np.bincount(group, self.to_come(), groups),
        }
        return {name: with_total(column) for name, column in columns.items()}

    def bounds(self, counts: Columns, group: Index, drawn: CountBounds | None = None) -> Columns:
        """The `lower` and the `upper` end of what `counts` expects; `drawn` from `draws`."""
        groups = len(counts["expected"]) - 1
        drawn = drawn or CountBounds(self.draws(group, groups))
        both = np.column_stack(self.pending.intervals(group[self.rows], groups, drawn))
        lower, upper = counts["observed"] + self.unit * both
        if not (spread := self.revisions("conversions", group, groups)).any():
            return {"lower": lower, "upper": upper}
        # Revisions add a normal error.
        error = NormalDist().inv_cdf(TAILS[1]) * np.append(spread, np.linalg.norm(spread))
        mean = counts["expected"]
        below, above = np.hypot([lower - mean, upper - mean], error)
        return {"lower": np.maximum(mean - below, 0), "upper": mean + above}


def with_total(column: np.ndarray) -> np.ndarray:
    return np.append(column, column.sum())
