"""The cohort model's input: each click's times, and what a row model expects of it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from defcvr.data.curve import DelayCurve, estimate_curve
from defcvr.data.table import Clock, Codes, Flags, Floats, Index, Table, slices, sums
from defcvr.data.weights import click_counts

SPEEDS = np.linspace(-4, 4, 17)
"""A click's delay distribution is interpolated between those of these speeds."""
_MOST_UNCONVERTED = 500_000
"""Beyond this many, a sample of the unconverted rows stands for them all."""
_OLDEST = 3650
"""In days. Older rows are sampled as one."""


@dataclass(frozen=True)
class RowModel:
    """How clicks differ: their chance of converting, and the share of that due by an age.

    Both read wide codes. Without `arrived`, all clicks have the log's own delay curve.
    """

    cvr: Callable[[Codes], Floats]
    arrived: Callable[[Codes, Floats], Floats] | None = None


def hastened(share: Floats | float, speed: Floats | float) -> Floats:
    """The share arrived, with its odds multiplied by `exp(speed)` (proportional odds).

    For bell-shaped log delays this is close to a rescaling of time, and it keeps the window.
    """
    factor = np.exp(speed)
    return share * factor / (share * factor + (1 - share))


def still_converts(cvr: Floats, arrived: Floats) -> Floats:
    """The chance of a conversion, given none while the share `arrived` of them was due."""
    late = cvr * (1 - arrived)
    return late / np.maximum(1 - cvr + late, np.finfo(float).tiny)


def log_odds(chance: Floats) -> Floats:
    return np.log(chance) - np.log1p(-chance)


def _thinned(table: Table) -> tuple[Index, Floats]:
    """The rows to fit to, and what each is worth.

    If the unconverted rows are too many, a sample of each hour's weighs what they all did.
    """
    counts = click_counts(table.weight, table.propensity)
    weight = np.broadcast_to(1.0, len(table)) if counts is None else counts
    stride = math.ceil((len(table) - np.count_nonzero(table.converted)) / _MOST_UNCONVERTED)
    if stride <= 1:
        return (rows := np.flatnonzero(weight > 0)), weight[rows]
    # Heavy rows are few, and each matters.
    light = ~table.converted & (weight <= stride * weight.mean())
    drawn, hour = np.empty_like(light), np.empty(len(table), np.int32)
    random, (total, found) = np.random.default_rng(0), np.zeros((2, _OLDEST * 24 + 1))
    for part in slices(len(table)):
        hour[part] = np.ceil(np.minimum(table.elapsed[part], _OLDEST) * 24)
        drawn[part] = light[part] & (random.random(len(light[part]), np.float32) < 1 / stride)
        total += sums(hour[part], weight[part] * light[part], len(total))
        found += sums(hour[part], weight[part] * drawn[part], len(total))
    rows = np.flatnonzero((weight > 0) & (drawn | ~light | (found == 0)[hour]))
    factor = (total / np.maximum(found, 1e-300))[hour[rows]]
    return rows, weight[rows] * np.where(drawn[rows], factor, 1)


@dataclass(frozen=True)
class Clicks:
    """Rows as the cohort model sees them. Times are in days.

    Attributes:
        codes: The table's fields, followed by its column `segment` if it has one: a further field,
            which the row model does not know.
        weight: How many clicks the row is worth as evidence.
        elapsed: From the click to the end of observation; 0 if it came later.
        delay: NaN where no conversion has been seen.
        rate: The row model's chance of converting.
        speed: By the row model, the log odds that a conversion comes before the median delay.
        chance: By the row model, the chance of having converted so far.
        earlier: Which rows precede the training period. They show the delay, and not the rate.
    """

    curve: DelayCurve
    model: RowModel
    codes: Codes
    weight: Floats
    elapsed: Floats
    delay: Floats
    rate: Floats
    speed: Floats
    chance: Floats
    earlier: Flags

    @classmethod
    def of(
        cls, table: Table, clock: Clock, earlier: Table | None = None, model: RowModel | None = None
    ) -> "Clicks":
        """The rows to fit to. Without a `model`, they all have the log's mean rate and delay."""
        own = len(table)
        table = table if earlier is None else table.joined(earlier)
        rows, weight = _thinned(table)
        table = table.take(rows)
        # A few heavy rows must not pass for a peak in the delays.
        limit = np.quantile(weight[table.converted], 0.99) if table.converted.any() else 1
        curve = estimate_curve(table.delay, table.elapsed, clock, np.minimum(weight, 10 * limit))
        if model is None:
            mean = weight @ table.converted / (weight @ curve.arrived(table.elapsed))
            model = RowModel(lambda codes: np.full(len(codes), min(float(mean), 0.99)))
        return cls.scored(table, curve, weight, model, rows >= own)

    @classmethod
    def scored(
        cls, table: Table, curve: DelayCurve, weight: Floats, model: RowModel, earlier: Flags
    ) -> "Clicks":
        """Exactly the table's rows."""
        elapsed, median = table.elapsed.astype(np.float64), curve.quantile(0.5)
        rate, chance, speed = np.zeros((3, len(table)))
        codes = np.empty((table.store.shape[1], len(table)), np.int32).T  # It is read by field.
        for part in slices(len(table)):
            wide = table.wide_codes(part)
            codes[part], rate[part] = wide[:, : codes.shape[1]], model.cvr(wide)
            if model.arrived is None:
                chance[part] = curve.arrived(elapsed[part])
            else:
                chance[part] = model.arrived(wide, elapsed[part])
                half = model.arrived(wide, np.full(len(wide), median))
                speed[part] = log_odds(np.clip(half, 0.02, 0.98))
        np.clip(rate * table.columns.get("rate_factor", 1), 1e-9, 0.999, out=rate)
        chance *= rate
        if "segment" in table.columns:
            codes = np.column_stack([codes, table.columns["segment"].astype(codes.dtype)])
        return cls(curve, model, codes, weight, elapsed, table.delay, rate, speed, chance, earlier)

    def adjusted(self, factor: Floats, speed: Floats) -> "Clicks":
        """These rows with their rates multiplied, and their speeds raised."""
        moved = replace(self, rate=np.minimum(self.rate * factor, 0.999), speed=self.speed + speed)
        arrived = hastened(np.minimum(self.chance / self.rate, 1), speed)
        return replace(moved, chance=moved.rate * arrived)

    @cached_property
    def converted(self) -> Flags:
        return ~np.isnan(self.delay)

    @cached_property
    def due(self) -> Floats:
        """The conversions that each row is expected to bring in the end."""
        return self.weight * self.rate

    def by_speed(self, group: Index, groups: int) -> Floats:
        """What is `due`, `(groups, speeds)`."""
        size = len(SPEEDS)
        place = np.clip((self.speed - SPEEDS[0]) / (SPEEDS[1] - SPEEDS[0]), 0, size - 1.001)
        index, upper = group * size + place.astype(np.intp), self.due * (place % 1)
        total = sums(index, self.due - upper, groups * size)
        return (total + sums(index + 1, upper, groups * size)).reshape(groups, size)

    @cached_property
    def _typical(self) -> tuple[Floats, Floats]:
        """Shares arrived of all clicks, and those of a click of speed 0 at the same times."""
        typical = hastened(0.5, np.linspace(-14, 14, 281))
        mix = self.by_speed(np.zeros(len(self.rate), np.intp), 1)[0]
        overall = hastened(typical[:, None], SPEEDS) @ mix / mix.sum()
        return np.r_[0, overall, 1], np.r_[0, typical, 1]

    def arrived(self, elapsed: Floats, speed: Floats) -> Floats:
        """The share due by `elapsed` at these speeds. Over all rows, it averages to the curve.

        So a row model says only how clicks differ. If its distribution has the wrong shape, that
        does not bias their sum.
        """
        return hastened(np.interp(self.curve.arrived(elapsed), *self._typical), speed)
