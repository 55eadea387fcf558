"""The totals of a forecast's rows on the axis of click time, and what both axes share."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import partial

import numpy as np

from defcvr.analyses.forecast_money import Money
from defcvr.analyses.forecast_rows import Rows
from defcvr.analyses.open_clicks import Columns, OpenClicks, with_total
from defcvr.cohorts.pending import CountBounds, count_bounds, tails
from defcvr.data.table import Floats, Index, sums

_MOST_KEPT = 10**7
"""Draws of all rows together that a result keeps of one quantity."""


class Totals(ABC):
    """Each row's totals. Arrays over rows have one more entry at the end, for all rows together.

    Attributes:
        means: What is expected of each quantity that `draws` gives.
        seen: For those that are counts, the part that has come; `draws` leaves it out.
        joint: `(draws, rows)` of each, whole and in the log's own weights.
    """

    rows: Rows
    clicks: OpenClicks
    means: Columns
    seen: Columns
    joint: Columns

    @abstractmethod
    def draws(self) -> Iterator[Columns]:
        """`(some rows, DRAWS)` of each quantity, in order. Counts are in units of evidence."""

    @abstractmethod
    def columns(self) -> Columns:
        """The table's columns after the labels."""

    def intervals(self) -> Columns:
        """Each of `means`, followed by its `_lower` and `_upper`. It also fills `joint`."""
        bounds: dict[str, list[Floats]] = {name: [] for name in self.means}
        kept: dict[str, list[Floats]] = {name: [] for name in self.means}
        totals, columns = dict.fromkeys(self.means, np.zeros(1)), {}
        for part in self.draws():
            for name, draws in part.items():
                bounds[name].append(self._bounds(name, draws))
                kept[name].append(draws[:, : _MOST_KEPT // len(self.rows)].astype(np.float32))
                totals[name] = totals[name] + draws.sum(0)
        self.joint = {}
        for name, mean in self.means.items():
            both = np.column_stack([*bounds[name], self._bounds(name, totals[name])])
            self.joint[name] = np.concatenate(kept.pop(name)).T
            if name in self.seen:
                both = self.seen[name] + self.clicks.unit * both.clip(0)
                self.joint[name] *= self.clicks.unit
                self.joint[name] += self.seen[name][:-1]
            columns[name] = mean
            columns[f"{name}_lower"] = np.minimum(both[0], mean)
            columns[f"{name}_upper"] = np.maximum(both[1], mean)
        return columns

    def _bounds(self, name: str, draws: Floats) -> Floats:
        return count_bounds(draws) if name in self.seen else tails(draws)


def _ratio(name: str, three: list[np.ndarray], over: list[np.ndarray]) -> Columns:
    with np.errstate(divide="ignore", invalid="ignore"):
        ratios = [top / bottom for top, bottom in zip(three, over, strict=True)]
    return dict(zip((name, f"{name}_lower", f"{name}_upper"), ratios, strict=True))


class ByClick(Totals):
    """What the clicks of each row bring in the end.

    Args:
        row, cost: Of each of the snapshot's training rows; the latter for one of its clicks.
    """

    def __init__(
        self, clicks: OpenClicks, rows: Rows, row: Index, money: Money | None, cost: Floats | None
    ) -> None:
        self.clicks, self.rows, self._row, self._money = clicks, rows, row, money
        self._counts, self._drawn = clicks.counts(row, len(rows)), CountBounds()
        self.means = {"expected": self._counts["expected"]}
        self.seen = {"expected": self._counts["observed"]}
        weight = 1 if clicks.snapshot.weight is None else clicks.snapshot.weight
        self._cost = None if cost is None else with_total(sums(row, cost * weight, len(rows)))
        if money:
            pending, young = clicks.pending.clicks, clicks.rows
            arrived = clicks.cohorts.common.triangle.clicks.arrived
            end = np.maximum(pending.elapsed, pending.curve.times[-1])
            each = money.per_conversion(clicks.table.take(young), rows.segment[row[young]])
            each *= money.model.mean_growth(
                partial(arrived, speed=pending.speed), pending.elapsed, end
            )
            due = clicks.to_come()[young]
            count, value = (sums(row[young], due * x, len(rows)) for x in (1, each))
            self._each = value / np.maximum(count, 1e-300)
            self._booked = money.booked(row[clicks.snapshot.converted], len(rows))
            self.means["value"] = with_total(self._booked.final + value)

    def draws(self) -> Iterator[Columns]:
        money, start = self._money and self._money.draws(), 0
        roles, random = {"expected": "conversions", "value": "value"}, np.random.default_rng(7)
        spreads = {
            n: self.clicks.revisions(roles[n], self._row, len(self.rows)) for n in self.means
        }
        for counts in self.clicks.draws(self._row, len(self.rows)):
            part, drawn = slice(start, start := start + len(counts)), {"expected": counts}
            self._drawn.add(counts)
            if money:
                segment, each = self.rows.segment[part], self._each[part] * self.clicks.unit
                drawn["value"] = money.orders(counts, each, segment)
                drawn["value"] += money.booked(self._booked, part, segment)
            for name, spread in spreads.items():
                if spread.any():
                    drawn[name] = drawn[name] + random.normal(0, spread[part, None], counts.shape)
            yield drawn

    def columns(self) -> Columns:
        value = {name: each for name, each in self.intervals().items() if name.startswith("value")}
        columns = self._counts | self.clicks.bounds(self._counts, self._row, self._drawn)
        counts = [columns[name] for name in ("expected", "lower", "upper")]
        columns |= _ratio("cvr", counts, [columns["clicks"]] * 3)
        columns |= value
        if self._cost is not None:
            paid = [np.where(self._cost > 0, self._cost, np.nan)] * 3
            columns |= _ratio("cpa", paid, [counts[0], counts[2], counts[1]])
            columns |= _ratio("roas", [*value.values()], paid) if value else {}
            columns["cost"] = self._cost
        if self._money:
            columns["value_observed"] = with_total(self._booked.value)
        maturity = self.clicks.maturity(self._row, len(self.rows))
        columns["maturity"] = np.append(maturity, self.clicks.maturity(0 * self._row, 1))
        return columns
