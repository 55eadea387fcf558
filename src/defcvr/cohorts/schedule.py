"""On which days conversions will come: the clicks' convolution with their segment's delays.

Times are in days from the midnight that starts the day on which observation ended.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy import sparse

from defcvr.cohorts.model import CohortModel
from defcvr.cohorts.pending import DRAWS
from defcvr.data.curve import estimate_curve
from defcvr.data.table import Floats, Index, Table, sums

_LEAST_CONVERSIONS, _MOST_CURVES = 100, 60
"""The largest segments with this many have a curve of their own. The common curve, only faster or
slower, would give a fast segment the tail of the slow ones."""
_MOST_TIMES = 1500
"""Clicks are pooled by hour, or by more hours if a window has more than this many."""
_WAVE_MEMORY = 7
"""In periods, as in the common fit."""

Curve = Callable[[Floats], Floats]


class Delays:
    """Each segment's delay curve.

    Args:
        table, segment: All clicks before the cut-off.
        speed: Each segment's mean, for those without a curve of their own.
    """

    def __init__(self, model: CohortModel, table: Table, segment: Index, speed: Floats) -> None:
        clicks, common = model.common.triangle.clicks, model.clicks.curve
        speeds, self._which = np.unique(np.round(2 * speed.clip(-6, 6)) / 2, return_inverse=True)
        self._curves: list[Curve] = [partial(clicks.arrived, speed=each) for each in speeds]
        followed = table.converted & (table.elapsed >= 0.9 * common.follow_up)
        size = sums(segment[followed], None if table.weight is None else table.weight[followed])
        largest = np.argsort(-size, kind="stable")[:_MOST_CURVES]
        for number in largest[size[largest] >= _LEAST_CONVERSIONS]:
            own = table.take(np.flatnonzero(table.converted & (segment == number)))
            self._which[number] = len(self._curves)
            self._curves.append(
                estimate_curve(own.delay, own.elapsed, common.clock, own.weight).arrived
            )
        self._reach = common.times[-1]

    def spread(
        self, time: Floats, segment: Index, due: Floats, edges: Floats, factor: Curve | None = None
    ) -> Floats:
        """`(segments, days)`: what these clicks bring between the `edges`, of all that is `due`.

        Args:
            factor: From a delay to what a conversion then counts for; by default 1.
        """
        hours = next((h for h in (1, 4, 12) if self._reach * 24 / h <= _MOST_TIMES), 24)
        pool = np.unique(np.floor(time * 24 / hours + 1e-6), return_inverse=True)[1]
        ages = edges - (sums(pool, time) / sums(pool, None))[:, None]
        mass = sparse.csr_array((due, (segment, pool)), (len(self._which), len(ages)))
        counted = 1.0 if factor is None else factor((ages[:, 1:] + ages[:, :-1].clip(0)) / 2)
        result = np.zeros((len(self._which), len(edges) - 1))
        for number, curve in enumerate(self._curves):
            if len(rows := np.flatnonzero(self._which == number)):
                result[rows] = mass[rows] @ (np.diff(curve(ages)).clip(0) * counted)
        return result


@dataclass(frozen=True)
class Days:
    """What the calendar clock will do to all conversions of each day ahead.

    Attributes:
        factor: Its mean: the weekday, and what is left of the latest wave.
        doubt: `(days, DRAWS)`, of mean 1.
        level_doubt: `(DRAWS,)`, of mean 1: the error in the rate of the clicks ahead.
    """

    factor: Floats
    doubt: Floats
    level_doubt: Floats

    @classmethod
    def of(cls, model: CohortModel, ahead: Floats, random: np.random.Generator) -> "Days":
        """`ahead` is the time from the end of observation to the middle of each day."""
        common = model.common
        fit, triangle, counts = common.posterior, common.triangle, common.counts
        period = np.ceil(ahead / triangle.period).astype(np.intp).clip(1)
        errors = fit.errors(DRAWS, random)[:, 0]
        log_factor, error = np.zeros(len(ahead)), np.zeros((len(ahead), DRAWS))
        if triangle.period == 1:  # Otherwise its cycle is no week.
            weekdays = fit.values[0, fit.axes["weekday"]]
            log_factor += (weekdays - np.log(np.exp(weekdays).mean()))[-period % 7]
            error += errors[:, fit.axes["weekday"]].T[-period % 7]

        # The wave goes on from where it is, and fades.
        latest = counts.index["calendar"][counts.cell[1, 0]] + fit.axes["calendar"].start
        log_factor += fit.part("wave")[0, latest] * np.exp(-period / _WAVE_MEMORY)
        wave = fit.variances["wave"] * np.exp(-np.abs(period - period[:, None]) / _WAVE_MEMORY)
        daily = (fit.variances["day"] * min(triangle.period, 1) + fit.misfit) * np.eye(len(ahead))
        error += random.multivariate_normal(0 * ahead, wave + daily, DRAWS, method="eigh").T

        # The axes share one constant among them, so the error is that of whole cohorts ahead.
        cohort = triangle.expected.sum(0)
        level = np.average(fit.linear_error(errors[:, None], counts.cell[0])[:, 0], 1, cohort)
        level = level * max(model.whole.past_error() / max(level.var(), 1e-12), 1) ** 0.5
        doubt, level_doubt = np.exp(error), np.exp(level.clip(-3, 3))
        return cls(
            np.exp(log_factor),
            doubt / doubt.mean(1, keepdims=True),
            level_doubt / level_doubt.mean(),
        )
