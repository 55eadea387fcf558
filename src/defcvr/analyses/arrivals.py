"""Conversions by the day on which they happened, and the gaps in them."""

import math
from dataclasses import dataclass

import numpy as np

from defcvr.cohorts.model import CohortModel
from defcvr.data.pipeline.observation import OUTAGE_LEVEL
from defcvr.data.pipeline.snapshot import Snapshot
from defcvr.data.table import Floats, slices, sums
from defcvr.data.times import DAY, HOUR

EVIDENCE = 15.0
"""The log-likelihood ratio that a finding needs: chance gives it about once in 3 million tries."""


@dataclass(frozen=True)
class Arrivals:
    """Conversions per calendar day from day `first`: recorded, and expected at a steady rate.

    Attributes:
        unit: The conversions that make one piece of evidence: a row's, or a clump's.
    """

    first: int
    recorded: Floats
    expected: Floats
    unit: float

    @classmethod
    def of(cls, snapshot: Snapshot, cohorts: CohortModel) -> "Arrivals":
        curve = cohorts.clicks.curve
        clicks, step = snapshot.click_times(snapshot.train), max(snapshot.grid.tick, HOUR)
        seen, moments = snapshot.conversions(snapshot.train, snapshot.observed)
        conversions, weight = snapshot.grid.axis.local(moments), snapshot.tempered_weight
        weight = np.ones(len(clicks), np.float32) if weight is None else weight
        first = int(clicks.min()) // DAY
        end = min(
            snapshot.grid.wall(snapshot.observed),
            max(int(clicks.max()) + snapshot.window + snapshot.report_lag, conversions.max()) + 1,
        )
        # What is due in each step of time is the clicks' convolution with the delay's chances.
        steps = -((first * DAY - end) // step)
        clicked = np.zeros(steps)
        for part in slices(len(clicks)):
            clicked += sums((clicks[part] - first * DAY) // step, weight[part], steps)[:steps]
        chances = np.diff(curve.arrived(np.arange(steps + 1) * (step / DAY)))
        size = 1 << (2 * len(clicked)).bit_length()
        due = np.fft.irfft(np.fft.rfft(clicked, size) * np.fft.rfft(chances, size))[:steps]
        due[-1] *= (end - first * DAY) / step - (steps - 1)  # The last step is not over.
        expected = sums(np.arange(steps) * step // DAY, np.maximum(due, 0))
        expected *= weight[snapshot.converted].sum(dtype=float) / max(expected.sum(), 1e-9)
        days = np.clip(conversions // DAY - first, 0, len(expected) - 1)
        recorded = sums(days, weight[seen], len(expected))
        if len(expected) >= 21:  # A business that closes at weekends has no gap there.
            weekday = np.arange(len(expected)) % 7
            shares = [sums(weekday, n) / max(n.sum(), 1e-9) for n in (recorded, expected)]
            expected *= np.minimum(shares[0] / np.maximum(shares[1], 1e-9), 7)[weekday]
        unit = max(
            float(weight[seen].mean(where=weight[seen] > 0)),
            cohorts.common.posterior.dispersion * weight.mean(dtype=float).clip(max=1),
        )
        return cls(first, recorded, expected, unit)

    def gaps(self) -> list[range]:
        """The runs of days that an outage explains far better than chance, in time order."""
        expected, recorded = self.expected / self.unit, self.recorded / self.unit
        scores = (1 - OUTAGE_LEVEL) * expected + math.log(OUTAGE_LEVEL) * recorded
        # A busy day ends a run however much evidence came before it; a stray conversion does not.
        busy = (scores < 0) & (recorded > 2)
        runs, start, total, best, stop = [], 0, 0.0, 0.0, 0
        for day, score in enumerate([*np.where(busy, -np.inf, scores).tolist(), -math.inf]):
            total += score
            if total > best:
                best, stop = total, day + 1
            if total <= 0 or total < best - EVIDENCE:
                if best > EVIDENCE:
                    runs.append(range(start, stop))
                start, total, best = day + 1, 0.0, 0.0
        return runs
