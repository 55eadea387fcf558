"""What the log's own past says about looking ahead, whatever the model's priors.

Both functions take tables of cohorts by delays, the latest cohort first: the conversions seen, and
those expected there if the rate had never moved.
"""

import numpy as np

from defcvr.data.table import Floats

RECENT, USUAL = 14, 730
"""A change is the rate of the latest so many cohorts against that of so many before them."""
_CLEAR = 3.0
"""Standard deviations of chance, beyond which a past change counts as one."""
_TRUST, _TRUST_WEIGHT = 1.0, 0.1
"""Without precedent a change lasts, and that belief is worth this share of a precedent."""
_ORIGINS = 60
_CHANCE = 1.5
"""Past forecasts overlap, so their mean error is itself noisy; chance is counted this often."""


def persistence(
    observed: Floats, expected: Floats, dispersion: float, horizon: int, change: float
) -> float:
    """The share of a `change` in the log of the rate that holds for the next `horizon` periods.

    It is the mean share that held of the log's earlier changes, each weighted by the square of its
    size over this one's, up to 1.
    """
    totals = np.pad(np.stack([observed.sum(1), expected.sum(1)]).cumsum(1), ((0, 0), (1, 0)))
    last = totals.shape[1] - 1
    origin = np.arange(horizon + RECENT, last - 2 * RECENT)

    def rate(start: np.ndarray, stop: np.ndarray) -> tuple[Floats, Floats]:
        seen, due = totals[:, np.minimum(stop, last)] - totals[:, start] + dispersion
        return np.log(seen / due), dispersion / np.minimum(seen, due)

    later, _ = rate(origin - horizon, origin)
    recent, recent_noise = rate(origin, origin + RECENT)
    usual, usual_noise = rate(origin + RECENT, origin + RECENT + USUAL)
    moved, held = recent - usual, later - usual
    clear = moved**2 > _CLEAR**2 * (recent_noise + usual_noise)
    weight = np.minimum(moved[clear] ** 2 / (change**2 + 1e-12), 1) / RECENT
    total = weight @ (held[clear] / moved[clear]) + _TRUST * _TRUST_WEIGHT
    return float(np.clip(total / (weight.sum() + _TRUST_WEIGHT), 0, 1))


def forecast_error(observed: Floats, expected: Floats, dispersion: float) -> float:
    """The mean squared error of the log of past forecasts, as far as it is clearly beyond chance.

    At each of some earlier ends of observation, the conversions that the open cohorts then went on
    to bring are compared with those expected at the rate seen up to then.
    """
    cohorts, delays = observed.shape
    when = np.subtract.outer(np.arange(cohorts), np.arange(delays))
    errors = []
    latest = min(cohorts - RECENT, max(6 * delays, 365))
    for origin in np.unique(np.linspace(1, max(latest, 1), _ORIGINS).astype(int)):
        part = slice(origin, origin + 2 * max(delays, RECENT))
        later = when[part] < origin
        came, due, seen, known = (
            table[part][cells].sum() + dispersion / 2
            for cells in (later, ~later)
            for table in (observed, expected)
        )
        due *= seen / known
        chance = dispersion * (1 / due + 1 / seen)
        errors.append(
            (np.log(came / due) ** 2, chance, min(origin / delays, 1) / (chance + 0.1**2))
        )
    square, chance, weight = np.transpose(errors)
    return float(np.average(square - _CHANCE * chance, weights=weight))
