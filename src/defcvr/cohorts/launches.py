"""The rate and the delay of a segment that is too new to have shown its long delays.

Its few conversions may mean a poor rate or a long delay, and its delays may run on where no other
segment's do. So it is taken to have the shape of the established segments' delays, with time
rescaled (an accelerated failure time):

    F(t) = B(t / median) / B(window / median)

The posterior of its median and its rate is worked out on a grid, under normal priors on their
logarithms that are as wide as the established segments differ.
"""

from dataclasses import dataclass

import numpy as np

from defcvr.cohorts.clicks import Clicks
from defcvr.data.table import Flags, Floats, Index, sums

_GRID = np.linspace(-3.5, 3.5, 57)
_LEAST_CONVERSIONS = 30
_LEAST_SPREADS = 1.0, 0.5
"""Of the log median and of the log rate. A few segments understate how far the next may be."""
_INTERVALS = 8
_MOST_EVIDENCE = 80
"""The borrowed shape is not exact, so more conversions than this teach no more about the median."""


@dataclass(frozen=True)
class Launch:
    """The posterior for one segment.

    Attributes:
        factor: Its mean rate over the row model's.
        belief, to_come: For each point of the grid, its chance and the conversions still to come.
    """

    factor: float
    belief: Floats
    to_come: Floats


class Established:
    """What the segments with clicks as old as the window have in common."""

    def __init__(self, clicks: Clicks, segment: Index, dispersion: float) -> None:
        self.clicks, self.dispersion, self.reach = clicks, dispersion, clicks.curve.times[-1]
        random, tick = np.random.default_rng(0), clicks.curve.clock.resolution
        medians, rates, scaled = [], [], []
        mature = clicks.elapsed >= self.reach
        self.young = np.flatnonzero(sums(segment, mature) == 0)
        for number in np.flatnonzero(
            sums(segment, mature & clicks.converted) >= _LEAST_CONVERSIONS
        ):
            rows = mature & (segment == number)
            seen = np.flatnonzero(rows & clicks.converted)
            seen = random.choice(seen, 2000, p=clicks.weight[seen] / clicks.weight[seen].sum())
            delay = clicks.delay[seen] + random.uniform(0, tick + 1e-9, len(seen))
            medians.append(np.median(delay))
            rates.append(np.average(clicks.converted[rows], weights=clicks.weight[rows]))
            scaled.append(delay / medians[-1])
        self.medians, self.rates = np.log(medians), np.log(rates)
        # Delays that the window cuts off, or that the clock blurs, do not show the shape.
        clear = [each for each, m in zip(scaled, medians, strict=True) if tick < m < self.reach / 4]
        self._scaled = np.sort(np.concatenate(clear or scaled or [np.empty(0)]))

    def _arrived(self, time: Floats, median: Floats) -> Floats:
        def share(time: Floats | float) -> Floats:
            shares = np.linspace(0, 1, len(self._scaled) + 1)
            return np.interp(time / median, np.append(0, self._scaled), shares)

        return share(np.minimum(time, self.reach)) / share(self.reach)

    def launch(self, rows: Flags) -> Launch:
        clicks, seen = self.clicks, rows & self.clicks.converted
        median, rate = (
            np.exp(each.mean() + _GRID * max(each.std(), least))
            for each, least in zip((self.medians, self.rates), _LEAST_SPREADS, strict=True)
        )
        # The rows are pooled by age, and share the segment's rate as they do in the row model.
        age = clicks.elapsed[rows]
        group = (age / max(age.max(), 1e-9) * 63).astype(np.intp)
        due = sums(group, clicks.due[rows])
        age = sums(group, clicks.due[rows] * age) / np.maximum(due, 1e-300)
        volume = due * clicks.weight[rows].sum() / due.sum()
        edges = np.linspace(0, clicks.elapsed[rows].max(), _INTERVALS + 1)
        if tick := clicks.curve.clock.resolution:
            edges = np.unique(np.ceil(edges / tick - 1e-3) * tick)
        count = np.histogram(clicks.delay[seen] + tick / 2, edges, weights=clicks.weight[seen])[0]
        exposure = self._arrived(np.minimum.outer(edges, age), median[:, None, None]) @ volume
        shown = exposure[:, -1:] + 1e-9
        # The likelihood is that of the total, times that of the delays given the total.
        shares = np.diff(exposure) / shown + 1e-3
        shape = (
            np.log(shares) @ count * min(_MOST_EVIDENCE / max(count.sum(), 1), 1 / self.dispersion)
        )
        mean = shown * rate
        total = (count.sum() * np.log(mean) - mean) / (
            self.dispersion + count.sum() / _MOST_EVIDENCE
        )
        evidence = shape[:, None] + total - np.add.outer(_GRID**2, _GRID**2) / 2
        belief = np.exp(evidence - evidence.max()) * (rate < 1)
        belief /= belief.sum()
        final = belief.sum(0) @ rate * volume.sum()
        return Launch(final / due.sum(), belief.ravel(), ((volume.sum() - shown) * rate).ravel())
