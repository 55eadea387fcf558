"""How the fields speed up or slow down a conversion: a proportional-hazards model of the delay.

A row's delays have the cumulative hazard `r H(t)`, and `log r` is a sum of shrunken effects. Only
converted rows enter, each given that its conversion came in time to be seen, so a change in the
rate cannot pass for one in the pace. If `r H` is `a` and `b` at the ends of the delay's bin, and
`c` at the end of observation, then with `g(x) = x / (exp(x) - 1)`, `log r` has

    the score  g(b - a) - a - g(c)    and about the information  1 - g(c) ** 2 exp(c).

`H` is whatever makes the mixture of all rows' delays equal to the log's delay curve.
"""

import math
from functools import partial

import numpy as np

from defcvr.data.curve import DelayCurve
from defcvr.data.encoder import Encoder
from defcvr.data.table import Floats, Table, sums
from defcvr.data.weights import worth
from defcvr.estimators.additive.backfitting import Backfit
from defcvr.estimators.additive.clumps import click_days
from defcvr.estimators.additive.effects import coarse_first, field_effects
from defcvr.serving.hazards import ProportionalHazards
from defcvr.serving.vectors import FieldVectors

_MOST_CONVERSIONS = 200_000
_SWEEPS, _PRIOR_SWEEPS = 6, 4
"""In all, and of those the first, which find the priors."""
_MOST_LOG_PACE = 8
_LEAST_INSIDE, _MOST_INSIDE = 0.75, 1 - 1e-4
"""The first holds where the delays do not thin out at all. The second keeps `H` finite."""


def fit_paces(table: Table, encoder: Encoder, curve: DelayCurve) -> ProportionalHazards:
    rows = np.flatnonzero(table.converted)
    table = table.take(rows[:: len(rows) // _MOST_CONVERSIONS + 1])
    times, weight = np.array(curve.times), worth(table)
    followed = np.minimum(table.elapsed, times[-1])
    bins = np.searchsorted(times[1:-1], table.delay + curve.clock.resolution / 2, side="right")
    place = np.interp(followed, times, np.arange(len(times)))
    last, beyond = np.minimum(place.astype(np.intp), len(times) - 2), place.astype(np.float32)
    beyond -= last
    overall = -np.log1p(-_share_inside(curve) * np.array(curve.shares))

    def limits(baseline: Floats) -> Floats:
        """`H` at each row's `a`, `b` and `c`."""
        end = baseline[last] + beyond * np.diff(baseline)[last]
        ends = np.minimum(baseline[bins], end), np.minimum(baseline[bins + 1], end), end
        return np.array(ends, np.float32)

    terms, baseline = field_effects(table, encoder, click_days(table)), overall
    fitted = Backfit(partial(_derivatives, limits(overall), weight), 0.0, np.zeros(len(table)))
    for sweep in range(_SWEEPS):
        if sweep == _PRIOR_SWEEPS:
            information = fitted.derivatives()[1]
            for term in terms:
                term.fix_prior(information)
        fitted.fit(coarse_first(terms), 1)
        log_pace = fitted.sums.clip(-_MOST_LOG_PACE, _MOST_LOG_PACE)
        seen = -np.expm1(-limits(baseline)[2] * np.exp(log_pace))
        baseline = _baseline(overall, log_pace, weight / np.maximum(seen, seen.mean() / 10 + 1e-12))
        fitted.derivatives_at = partial(_derivatives, limits(baseline), weight)
    hazard = np.maximum(np.diff(baseline) / np.diff(times), 1e-9) * math.exp(fitted.intercept)
    effects = np.concatenate([term.values for term in terms], dtype=np.float32)[:, None]
    vectors = FieldVectors(effects, encoder.sizes)
    return ProportionalHazards(times[:-1], hazard[:, None], vectors, curve.clock.maturity)


def _share_inside(curve: DelayCurve) -> float:
    """The share of delays within the window, if they went on thinning out as in its second half.

    A slow row loses more beyond the window than a fast one, and so has another shape within it.
    """
    if math.isinf(window := curve.clock.maturity):
        return _MOST_INSIDE
    third, fourth = np.diff(curve.arrived(window * np.array([0.5, 0.75, 1])))
    outside = fourth**2 / max(third - fourth, 1e-9)
    return float(np.clip(1 / (1 + outside), _LEAST_INSIDE, _MOST_INSIDE))


def _derivatives(limits: Floats, weight: Floats, log_pace: Floats) -> tuple[Floats, Floats]:
    pace = np.exp(log_pace.clip(-_MOST_LOG_PACE, _MOST_LOG_PACE), dtype=np.float32)
    start, stop, end = limits * pace
    width, end = (x.clip(1e-6, 50) for x in (stop - start, end))
    ratio = end / np.expm1(end)
    score = width / np.expm1(width) - np.minimum(start, 10) - ratio
    information = weight * np.maximum(1 - ratio * (ratio + end), 1e-6)
    # Wide bins hold less than that, and where the model misfits, the scores vary more.
    return weight * score, information * ((weight @ score**2 + 1e-6) / information.sum())


def _baseline(overall: Floats, log_pace: Floats, weight: Floats) -> Floats:
    """The `H` at which rows of these paces, so weighted, have the `overall` cumulative hazard."""
    group = np.round((log_pace + _MOST_LOG_PACE) * 10).astype(np.intp)
    mass = sums(group, weight)
    pace = np.exp(sums(group, weight * log_pace)[mass > 0] / mass[mass > 0])
    grid = np.geomspace(1e-12, 1e5, 400)
    arrived = -np.expm1(-np.outer(grid, pace)) @ mass[mass > 0] / mass.sum()
    mixed = -np.log1p(-np.minimum(arrived, 1 - 1e-9))
    found = np.interp(np.log(np.maximum(overall, 1e-300)), np.log(mixed), np.log(grid))
    return np.exp(found) * (overall > 0)
