"""A cut log under the cohort model: what its open clicks will still bring, group by group."""

from dataclasses import dataclass, replace

import numpy as np

from defcvr.cohorts import Clicks, CohortModel, Pending
from defcvr.cohorts.clicks import RowModel
from defcvr.data.logs.cut import Cut
from defcvr.data.table import Floats, Index, Table
from defcvr.data.weights import worth


@dataclass(frozen=True)
class OpenClicks:
    """The clicks before the cut-off whose labels are not final.

    Attributes:
        rows: Their positions among the cut's training rows.
        unit: What one click of evidence counts for in the log's own weights; mostly 1.
        apart: Whether the groups to come are the values of a column.
    """

    cut: Cut
    cohorts: CohortModel
    pending: Pending
    rows: Index
    unit: float
    apart: bool

    @classmethod
    def of(
        cls,
        table: Table,
        cut: Cut,
        earlier: Table | None = None,
        model: RowModel | None = None,
        by: int | Index | None = None,
    ) -> "OpenClicks":
        """Fits the cohort model to the logged clicks, whatever their propensities.

        Args:
            table: The cut's training rows, all of them.
            by: What totals will be grouped by, unless by date: one of the model's fields, or each
                row's value in another column.
        """
        fields = table.store.shape[1] if model else 0

        def logged(rows: Table, value: Index | None) -> Table:
            columns: dict[str, Floats] = (
                {} if value is None else {"value": value.astype(np.float64)}
            )
            return replace(rows, propensity=None, columns=columns)

        value, field = (by, fields) if isinstance(by, np.ndarray) else (None, by)
        table = logged(table, value)
        if earlier is not None:  # Their values are not known, and count as one more.
            earlier = logged(
                earlier, None if value is None else np.full(len(earlier), value.max() + 1)
            )
        weight, rows = worth(table), np.flatnonzero(table.elapsed < cut.clock.maturity)
        clicks = Clicks.of(table, cut.clock, earlier, model)
        cohorts = CohortModel(clicks, range(fields), field)
        young = Clicks.scored(
            table.take(rows),
            clicks.curve,
            weight[rows],
            model or clicks.rate[0],
            np.zeros(len(rows), bool),
        )
        unit = 1.0 if table.weight is None else float(table.weight.sum(dtype=float) / weight.sum())
        return cls(cut, cohorts, Pending(cohorts, young, field), rows, unit, by is not None)

    @classmethod
    def featureless(cls, cut: Cut) -> "OpenClicks | None":
        """With one rate and one delay curve for all clicks; None if none has converted."""
        table, rows = cut.table(np.empty((len(cut.train), 0), np.int32)), cut.earlier_sample
        earlier = cut.table(np.empty((len(rows), 0), np.int32), rows) if len(rows) else None
        return cls.of(table, cut, earlier) if table.converted.any() else None

    def to_come(self) -> Floats:
        """For each of the cut's training rows, in the log's own weights."""
        weight, due = self.cut.tempered_weight, np.zeros(len(self.cut.train))
        due[self.rows] = self.pending.chance
        return due if weight is None else due * weight

    def totals(self, group: Index, groups: int) -> tuple[dict[str, np.ndarray], dict[str, float]]:
        """Clicks and conversions, with the bounds of the final ones: by group, and of all."""
        weight, converted = self.cut.weight, ~np.isnan(self.cut.delay)
        observed = np.bincount(
            group[converted], None if weight is None else weight[converted], groups
        )
        bounds, whole = self.pending.intervals(group[self.rows], groups, self.apart)
        columns = {
            "clicks": np.bincount(group, weight, groups),
            "observed": observed,
            "expected": observed + np.bincount(group, self.to_come(), groups),
        }
        total = {name: column.sum().item() for name, column in columns.items()}
        for name, each, one in zip(("lower", "upper"), bounds, whole, strict=True):
            columns[name], total[name] = (
                observed + self.unit * each,
                total["observed"] + self.unit * float(one),
            )
        return columns, total
