"""Intervals for clicks in time, from leaving out blocks of consecutive days.

Clicks of one day share bursts, and days in a row share a level, so only long blocks are nearly
independent. There are few of those, which a bootstrap's percentiles do not allow for and Student's
t does.
"""

import math

import numpy as np
from scipy.special import stdtrit

from defcvr.data.table import Floats, Index, sums

FEWEST_DAYS = 3
"""Two blocks would give an interval of 12.7 standard errors each way, which says nothing."""
_FEWEST_BLOCKS = 5
"""Where the days allow. The t quantile is then 2.8, and it rises steeply with fewer."""


def day_count(time: Floats) -> int:
    """The number of days with a click. `time` is in days, whose whole numbers are midnights."""
    return len(np.unique(np.floor(time)))


def day_blocks(time: Floats, weight: Floats) -> Index:
    """Each click's block, from 0: about sqrt(days) runs of whole days, of about equal weight.

    With fewer than `FEWEST_DAYS`, they are runs of click times; with as few of those, of rows.
    """
    for unit in (np.floor(time), time, np.arange(len(time))):
        units, position = np.unique(unit, return_inverse=True)
        if len(units) >= FEWEST_DAYS:
            break
    count = max(round(math.sqrt(day_count(time))), _FEWEST_BLOCKS)
    size = sums(position, weight)
    middle = (size.cumsum() - size / 2) / size.sum()
    block = np.minimum((middle * count).astype(int), count - 1)
    return np.unique(block, return_inverse=True)[1][position]


def ratio_margin(top: Floats, bottom: Floats, block: Index) -> tuple[float, float]:
    """sum(top) / sum(bottom) over the clicks, and half the width of its 95% interval.

    A few blocks can agree by luck, so the margin is at least that of independent clicks.
    """
    margin = max(_margin(sums(block, top), sums(block, bottom)), _margin(top, bottom))
    return float(top.sum() / bottom.sum()), margin


def _margin(top: Floats, bottom: Floats) -> float:
    """t sqrt((n - 1) var(r)), where r[i] is the ratio without part i of n: the jackknife's."""
    if np.count_nonzero(bottom) < 2:
        return math.inf
    without, freedom = (top.sum() - top) / (bottom.sum() - bottom), len(top) - 1
    return float(stdtrit(freedom, 0.975) * np.sqrt(freedom * without.var()))
