"""The distribution of the delay, without regard to features and corrected for censoring."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from defcvr.data.table import Clock, Flags, Floats, Table
from defcvr.errors import DefcvrError

_KNOTS = 128
_INSTANT = 1e-6
"""In days: where the curve has its first knot if many delays are 0."""
_ENOUGH = 30
"""Conversions that must have been followed up to a time before the curve is read off there."""


@dataclass(frozen=True)
class DelayCurve:
    """The share of eventual conversions that has arrived by each time, linear between knots.

    Attributes:
        follow_up: The curve is measured up to here. If this is short of the clock's maturity,
            the rest is an exponential tail fitted to the longer delays.
    """

    clock: Clock
    times: tuple[float, ...]
    shares: tuple[float, ...]
    follow_up: float

    def arrived(self, elapsed: ArrayLike) -> Floats:
        return np.interp(elapsed, self.times, self.shares)  # type: ignore[arg-type]

    def rate(self, table: Table) -> float:
        """The share of the population that converts in the end, going by the table's rows."""
        weight = table.population_weight()
        seen = np.average(table.converted, weights=weight)
        return float(seen / np.average(self.arrived(table.elapsed), weights=weight))

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "DelayCurve":
        clock = Clock(
            math.inf if stored["window"] is None else stored["window"], stored["resolution"]
        )
        return cls(clock, tuple(stored["times"]), tuple(stored["shares"]), stored["follow_up"])

    def to_json(self) -> dict[str, Any]:
        return {
            "window": None if math.isinf(self.clock.window) else self.clock.window,
            "resolution": self.clock.resolution,
            "times": self.times,
            "shares": self.shares,
            "follow_up": self.follow_up,
        }

    def quantile(self, share: ArrayLike) -> Floats:
        return np.interp(share, self.shares, self.times)  # type: ignore[arg-type]

    def hazard_bins(self, bins: int) -> tuple[Floats, Floats, Flags]:
        """This curve as a hazard that is constant within bins. Stored models depend on them.

        Edges are quantiles of the delay together with evenly spaced times. Past the log's
        follow-up, nothing tells a late conversion from none, so the bins there keep the tail.

        Returns:
            Where each bin starts, its hazard per day, and whether it is within the follow-up.
        """
        tick, reach = self.clock.resolution, min(self.follow_up, float(self.quantile(0.999)))
        shares = np.linspace(0, 1, bins // 2, endpoint=False)
        edges = np.append(self.quantile(shares), np.linspace(0, reach, bins - bins // 2, False))
        edges = edges[edges < reach]
        if self.follow_up < self.clock.maturity:
            edges = np.append(edges, np.linspace(reach, self.times[-1], 4, endpoint=False))
        edges = np.unique(np.floor(edges / tick + 1e-6) * tick if tick else edges)
        edges = edges[np.append(True, np.diff(edges) > 1e-4 * self.quantile(0.5))]
        # With a window, only the shape before it matters, so the share that is left beyond it is
        # a free choice.
        ends = np.append(edges, self.times[-1])
        inside = 1 - 1e-4 if math.isinf(self.clock.maturity) else 0.95
        hazard = np.diff(-np.log1p(-inside * self.arrived(ends))) / np.diff(ends)
        return edges, np.maximum(hazard, 1e-3 * hazard.mean()), edges < reach


def estimate_curve(
    delay: Floats, elapsed: Floats, clock: Clock, weight: Floats | None = None
) -> DelayCurve:
    """The chain-ladder (reverse-time Kaplan-Meier) estimate; `delay` is NaN where unconverted.

    Of the conversions that were followed up to a knot and had arrived by then, it takes the share
    that had arrived by the knot before. Only converted rows enter, so a conversion rate that
    drifts over time does not bend the curve.
    """
    seen = ~np.isnan(delay)
    if not seen.any():
        raise DefcvrError(
            "No conversion was seen before the cut-off, so there is nothing to learn from. "
            "Check the conversion column, or choose a later cut-off or a longer window."
        )
    weight = np.ones(seen.sum()) if weight is None else weight[seen].astype(np.float64)
    # The middle of a delay's interval is on the right side of every knot, whatever the rounding.
    delay = delay[seen].astype(np.float64) + clock.resolution / 2
    followed = np.minimum(elapsed[seen].astype(np.float64), clock.maturity)
    enough = min(_ENOUGH, max(len(delay) // 4, 1))
    reach = float(np.partition(followed, -enough)[-enough])
    if reach < clock.maturity:
        reach = min(reach, float(np.quantile(followed, 0.9, method="higher")))

    times = _knots(delay, reach, clock.resolution)
    arrival = np.searchsorted(times, delay, side="right")
    last = np.searchsorted(times, followed + clock.resolution / 2, side="right") - 1
    inside = arrival <= last
    size = len(times) + 1
    arrivals = np.bincount(arrival[inside], weight[inside], size)
    leavers = np.bincount(last[inside] + 1, weight[inside], size)
    followed_arrivals = np.cumsum(arrivals - leavers)[1:-1]
    fresh = arrivals[1:-1] / np.maximum(followed_arrivals, 1e-9)
    # No ratio may be 0: a conversion that was seen early proves that the curve starts early.
    ratios = np.maximum(1 - fresh, 1e-3)
    shares = np.append(np.cumprod(ratios[::-1])[::-1], 1.0)
    shares[0] = 0.0
    if reach < clock.maturity:
        times, shares = _extend(times, shares, delay, followed, weight, clock.maturity)
    return DelayCurve(clock, tuple(times.tolist()), tuple(shares.tolist()), reach)


def _knots(delay: Floats, reach: float, resolution: float) -> Floats:
    """Times from 0 to `reach`: evenly spaced, and closer where conversions are many."""
    quantiles = np.quantile(delay, np.linspace(0, 1, min(_KNOTS, len(delay) // 10 + 2)))[1:]
    inner = np.concatenate([quantiles, np.linspace(0, reach, _KNOTS)])
    inner[: len(quantiles)] = np.maximum(quantiles, _INSTANT)
    if resolution:
        inner = np.ceil(inner / resolution - 1e-3) * resolution
    inner = inner[(inner > 0) & (inner < reach - resolution / 2)]
    return np.concatenate([[0.0], np.unique(inner), [reach]])


def _extend(
    times: Floats, shares: Floats, delay: Floats, followed: Floats, weight: Floats, end: float
) -> tuple[Floats, Floats]:
    """Continues the curve to `end` with an exponential tail."""
    reach = times[-1]
    start = float(np.clip(np.interp(0.5, shares, times), reach / 8, reach / 2))
    late = (delay > start) & (followed > delay)
    if not late.any():
        return times, shares
    rate = _decay_rate(delay[late] - start, followed[late] - start, weight[late], 0.5 / reach)
    beyond = np.linspace(0, min(end - reach, 12 / rate), 33)[1:]
    level = (1 - np.interp(start, times, shares)) / math.expm1(min(rate * (reach - start), 50))
    shares = np.concatenate([shares, 1 - level * np.expm1(-rate * beyond)])
    return np.concatenate([times, reach + beyond]), shares / shares[-1]


def _decay_rate(delay: Floats, limit: Floats, weight: Floats, slowest: float) -> float:
    """The maximum-likelihood rate of exponential delays, each seen only if below its limit."""
    mean = float(np.average(delay, weights=weight))
    low, high = slowest, max(1 / mean, slowest)
    for _ in range(20):
        rate = math.sqrt(low * high)
        expected = 1 / rate - limit / np.expm1(np.minimum(rate * limit, 50))
        low, high = (rate, high) if np.average(expected, weights=weight) > mean else (low, rate)
    return rate
