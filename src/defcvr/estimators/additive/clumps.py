"""Rows that share a value and a day also share their luck: one order, one spree, one mailing.

So a cell, one value's rows of one day, has an effect of its own with the variance `t`. However
much information `I` its rows hold, it tells only `I / (1 + t I)` about the value on other days.
"""

import numpy as np

from defcvr.data.table import Floats, Index, Table, sums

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
        code: Each cell's code.
        variance: `t`.
    """

    def __init__(self, codes: Index, size: int, days: Index | None = None) -> None:
        self.size, self.variance = size, 0.0
        self.index, self.code = np.asarray(codes, np.intp), np.arange(size)
        if days is not None:
            count = int(days.max()) + 1
            self.index = self.index * count + days
            if size * count <= len(days):
                cells = np.arange(size * count)
            else:
                cells, self.index = np.unique(self.index, return_inverse=True)
            self.code = cells // count

    def sums(self, values: Floats) -> Floats:
        """Of the rows' values, in each cell."""
        return sums(self.index, values, len(self.code))

    def share(self, information: Floats) -> Floats:
        """How much of each cell's information is about its code."""
        return 1 / (1 + self.variance * information)

    def pooled(self, values: Floats) -> Floats:
        """The cells' values, summed for each code."""
        return sums(self.code, values, self.size)

    def fit_variance(self, score: Floats, information: Floats) -> None:
        """By restricted maximum likelihood, from how the cells of each code differ."""
        used = information > 1e-9
        used &= self.pooled(1.0 * used)[self.code] > 1
        if (stride := used.sum() // _MOST_CELLS) > 1:  # Whole codes, spread over the frequencies.
            codes = np.unique(self.code[used])
            used &= np.isin(self.code, codes[:: min(stride, max(len(codes) // 50, 1))])
        if used.sum() < 3:
            return
        code = np.unique(self.code[used], return_inverse=True)[1]
        score, information = score[used], information[used]

        def deviance(variance: float) -> float:
            share = 1 / (1 + variance * information)
            total, held = (np.bincount(code, share * each) for each in (score, information))
            within = share @ (score**2 / information) - (total**2 / held).sum()
            return float(within - np.log(share).sum() + np.log(held).sum())

        self.variance = float(min(_VARIANCES, key=deviance))
