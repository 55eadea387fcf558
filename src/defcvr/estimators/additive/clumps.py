"""Rows that share a value and a day also share their luck: one order, one spree, one mailing.

So a cell, one value's rows of one day, has an effect of its own with the variance `t`. However
much information `I` its rows hold, it tells only `I / (1 + t I)` about the value on other days.
"""

from bisect import bisect_left
from collections.abc import Sequence
from functools import cache

import numpy as np

from defcvr.data.table import Floats, Index, Table, distinct, sums

_VARIANCES = np.r_[0, np.geomspace(0.03, 3, 12)] ** 2
_LEAST_DAYS = 10
"""A log that spans fewer days is cut into this many periods, which stand in for days."""
_MOST_CELLS = 20_000
"""About so many are enough to choose among the variances."""


def click_days(table: Table) -> Index:
    """Each row's day, numbered from 0 at the latest click. Rows without a time share one."""
    elapsed = np.nan_to_num(table.elapsed, posinf=0)
    age = elapsed - elapsed.min()
    length = min(float(age.max()) / _LEAST_DAYS, 1.0) or 1.0
    # Elapsed times are rounded, so a whole number of days may fall a little short.
    return (age / length + 1e-3).astype(np.intp)


class Cells:
    """The rows of one field, grouped by code and day; without `days`, by code alone.

    Attributes:
        index: Each row's cell.
        code: Each cell's code, ascending.
        variance: `t`.
    """

    def __init__(
        self, codes: Index, size: int, days: Index | None = None, variance: float = 0.0
    ) -> None:
        self.size, self.variance, self._by_day = size, variance, days is not None
        self.index: Index = np.asarray(codes, np.intp)
        self.code: Index = np.arange(size)
        if days is not None:
            count = int(days.max()) + 1
            cells, self.index = distinct(self.index * count + days, size * count)
            self.code = cells // count

    def sums(self, values: Floats) -> Floats:
        """Of the rows' values, in each cell."""
        return sums(self.index, values, len(self.code))

    def share(self, information: Floats) -> Floats:
        """How much of each cell's information is about its code."""
        return 1 / (1 + self.variance * information)

    def row_shares(self, information: Floats) -> Floats:
        """The `share` of each row's cell, from the rows' information."""
        return self.share(self.sums(information)).take(self.index)

    def likeness(self, fields: Sequence[Index]) -> float:
        """How far two rows of a cell agree in other fields: 0 as any two rows do, 1 always."""
        rows = np.arange(0, len(self.index), len(self.index) // _MOST_CELLS + 1)
        last = np.empty(len(self.code), np.intp)
        last[self.index] = np.arange(len(self.index))
        rows = rows[last[self.index[rows]] != rows]
        if not len(rows) or not fields:
            return 1.0
        within, by_chance = (
            np.mean([codes[rows] != codes[others] for codes in fields])
            for others in (last[self.index[rows]], np.random.default_rng(0).permutation(rows))
        )
        return float(np.clip(1 - within / max(by_chance, 1e-9), 0, 1))

    def held(self, information: Floats) -> Floats:
        """For each code, what the rows' information tells of other days."""
        information = self.sums(information)
        return self.pooled(self.share(information) * information)

    def pooled(self, values: Floats) -> Floats:
        """The cells' values, summed for each code."""
        return sums(self.code, values, self.size)

    def fit_variance(self, score: Floats, information: Floats) -> None:
        """By restricted maximum likelihood, from how the cells of each code differ."""
        if not self._by_day:
            return
        used = information > 1e-9
        cells = self.pooled(1.0 * used)
        codes = np.flatnonzero(cells > 1)
        if (stride := int(cells[codes].sum()) // _MOST_CELLS) > 1:  # Spread over the frequencies.
            codes = codes[:: min(stride, max(len(codes) // 50, 1))]
        if cells[codes].sum() < 3:
            return
        kept = np.zeros(self.size, bool)
        kept[codes] = True
        used &= kept.take(self.code)
        score, information = score[used], information[used]
        starts, squares = (cells[codes].cumsum() - cells[codes]).astype(int), score**2 / information

        @cache
        def deviance(at: int) -> float:
            share = 1 / (1 + _VARIANCES[at] * information)
            total, held = (np.add.reduceat(share * each, starts) for each in (score, information))
            within = share @ squares - (total**2 / held).sum()
            return float(within - np.log(share).sum() + np.log(held).sum())

        best = bisect_left(
            range(len(_VARIANCES) - 1), 0.0, key=lambda at: deviance(at + 1) - deviance(at)
        )
        self.variance = float(_VARIANCES[best])
