"""The common fit for conversions whose clicks are not known.

The click clock is then the volume itself, which moves far more than a rate. A young cohort can be
judged only by its first conversions, so the delays get two more terms:

    log E[N(t, d)] = ... + reshape(t, d) + backlog(weekday(t - d), d)

The constants were chosen on synthetic reports and on the benchmark `nowcast_before`.
"""

from dataclasses import replace

import numpy as np

from defcvr.cohorts import priors
from defcvr.cohorts.bins import Bins
from defcvr.cohorts.common import CommonFit
from defcvr.cohorts.inference import SPEED
from defcvr.cohorts.priors import Effect
from defcvr.data.table import Floats, Index, sums

_BEND = 15
"""In periods: growth goes on for about this long."""
_LEAST_NOISE = 0.15
"""Of a day's log volume. With less, a turn in the volume is read as a change in the delays."""
_RESHAPE_MEMORY, _NEAR = 30, 1.5
"""A change in the delays' shape lasts about so many periods, and spans so many bins of delays."""


class VolumeFit(CommonFit):
    _STEADY = (
        *("earlier", "trend", "year", "season", "spell", "noise", "growth", "step", "burst"),
        *("weekday", "backlog", "pace", "reshape"),
    )
    """A replay knows the volumes and the delays, and so shows what the calendar may do."""

    def _within_bins(self, click: Index) -> Floats:
        """Old bins span weeks, in which the volume may double. Each cohort shows its own."""
        triangle = self.triangle
        due = triangle.expected
        shown = (due * (triangle.cohort >= triangle.delay)).sum(1)
        ratio, due = (triangle.observed().sum(1) + 1) / (shown + 1), due.sum(1) + 1e-12
        return (ratio * (sums(click, due) / sums(click, due * ratio))[click])[:, None]

    def _crossed(self, axes: dict[str, Index], delay: Bins) -> dict[str, Index]:
        crossed = {"reshape": SPEED, "backlog": "weekday"}
        return {name: axes[axis] * len(delay) + axes["delay"] for name, axis in crossed.items()}

    def _adapted(self, effects: list[Effect], speed: Bins, delay: Bins) -> list[Effect]:
        """Without a wave on the calendar: it cannot be told from one in the volume."""
        named = {each.name: each for each in effects}
        named["noise"] = replace(named["noise"], least=_LEAST_NOISE)
        named["wave"] = replace(named["wave"], usual=0.0)
        near, cycle = priors.smooth(np.arange(len(delay), dtype=float), _NEAR), self.triangle.cycle

        def by_delay(kernel: Floats, own: float) -> Floats:
            """`own` is the share of the variance that neighbouring delays do not have in common."""
            return np.kron(kernel, (1 - own) * near + own * np.eye(len(delay)))

        return [
            *named.values(),
            Effect("growth", "click", priors.smooth(self.bins.middles, _BEND), 0.3),
            Effect(
                "reshape", "reshape", by_delay(priors.reverting(speed, _RESHAPE_MEMORY), 0.2), 0.1
            ),
            # A quiet weekday holds back some delays more than others.
            Effect("backlog", "backlog", by_delay(np.eye(cycle) - 1 / cycle, 0.5), 0.1),
        ]
