"""A quick additive fit that finds how much to trust each field, and how the rate drifts.

Each code's effect is taken as normal around a smooth function of the code (of its frequency for
text, of its rank for numbers), with a variance for each field. Backfitting alternates Newton
steps on the effects with maximum marginal likelihood for those priors (empirical Bayes).
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit, logit

from defcvr.data.curve import DelayCurve
from defcvr.data.encoder import FIRST, MISSING, Encoder, Numeric
from defcvr.data.table import Floats, Index, Table

_MOST_ROWS = 1_000_000
_SWEEPS = 8
_PERIODS = 48
_PACE_NOISE = 0.1
"""The relative error in a period's share arrived, when that share is one half."""
_SPREADS = np.geomspace(0.01, 3.0, 40)
"""The standard deviations that a field's effects may have."""


@dataclass(frozen=True)
class Prior:
    """What the pilot found. The arrays have an element for each code of each field, in order.

    Attributes:
        effects: The pilot's own estimates, a good start.
        spreads: Each field's standard deviation around `centres`.
        drift: Pairs of an elapsed time and the logit then, less the logit at the cut-off.
        rows: What the weighted rows are worth in unweighted ones.
    """

    intercept: float
    effects: Floats
    centres: Floats
    spreads: list[float]
    drift: list[list[float]]
    rows: float


def find_prior(table: Table, encoder: Encoder, curve: DelayCurve | None, drifts: bool) -> Prior:
    """`curve` says how much of each row's conversion has had time to show; None, all of it."""
    rows = len(table)
    if rows > _MOST_ROWS:
        table = table.take(table.sample(_MOST_ROWS))
    weight = table.population_weight()
    weight = np.ones(len(table)) if weight is None else weight * (weight.sum() / (weight @ weight))
    seen = weight * table.converted
    exposed = weight * (curve.arrived(table.elapsed) if curve else 1)
    intercept = float(logit(np.clip(seen.sum() / exposed.sum(), 1e-6, 0.99)))
    fields = (*encoder.inputs, *encoder.attributes)
    codes = table.codes()
    effects = [
        _Effects(codes[:, at], field.size, isinstance(field, Numeric))
        for at, field in enumerate(fields)
    ]
    trend = _Trend(table.elapsed, curve) if drifts and curve else None
    # Coarse fields go first, so that they take what they share with the fields nested in them.
    terms: list[_Term] = [*filter(None, [trend]), *sorted(effects, key=lambda e: len(e.values))]
    score = np.full(len(table), intercept)
    for _ in range(_SWEEPS):
        for term in terms:
            cvr = expit(score)
            expected = exposed * cvr
            shift, change = term.update(seen - expected, expected * (1 - cvr))
            intercept += shift
            score += (change + shift).take(term.index)
    return Prior(
        intercept + (trend.values[0] if trend else 0),
        np.concatenate([field.values for field in effects]),
        np.concatenate([field.centres for field in effects]),
        [field.spread for field in effects],
        trend.pairs() if trend else [],
        float(weight.sum()) * rows / len(table),
    )


class _Term:
    """A value for each level of `index`, added to the logit."""

    def __init__(self, index: Index, size: int) -> None:
        self.index, self.values = index.astype(np.intp), np.zeros(size)

    def update(self, residual: Floats, curvature: Floats) -> tuple[float, Floats]:
        """Takes a step, and returns the change of the intercept and of each value."""
        size = len(self.values)
        slope = np.bincount(self.index, residual, size)
        information = np.bincount(self.index, curvature, size) + 1e-9
        level, values = self.posterior(self.values + slope / information, information)
        # Far from the optimum, a full Newton step on a logit overshoots.
        change = np.clip(values - self.values, -1, 1)
        self.values += change
        return float(np.clip(level, -1, 1)), change

    def posterior(self, estimate: Floats, information: Floats) -> tuple[float, Floats]:
        """The common level and the shrunken values, from each level's own noisy estimate."""
        raise NotImplementedError


class _Effects(_Term):
    def __init__(self, codes: Index, size: int, ordered: bool) -> None:
        super().__init__(codes, size)
        count = np.bincount(self.index, minlength=size)
        self.spread, self.centres = 0.3, np.zeros(size)
        if ordered:
            position = np.linspace(-1, 1, size - FIRST)
            self.basis = np.zeros((size, 4))
            self.basis[FIRST:, :3] = np.polynomial.legendre.legvander(position, 3)[:, 1:]
            self.basis[MISSING, 3] = 3
        elif size >= FIRST + 30:
            frequency = np.log1p(count)
            # Rare and unseen values are the least frequent, however many rows they add up to.
            frequency[:FIRST] = np.quantile(frequency[FIRST:], 0.02)
            frequency[MISSING] = frequency[FIRST:].mean()
            frequency = (frequency - frequency[FIRST:].mean()) / (frequency[FIRST:].std() + 0.5)
            self.basis = np.column_stack([frequency, np.maximum(frequency, 0)])
        else:
            self.basis = np.zeros((size, 0))

    def posterior(self, estimate: Floats, information: Floats) -> tuple[float, Floats]:
        trust = 1 / (1 / information + self.spread**2)
        design = np.column_stack([np.ones(len(estimate)), self.basis])
        ridge = np.diag([1e-9] + [1 / 0.3**2] * self.basis.shape[1])
        level, *slopes = np.linalg.solve(
            (design.T * trust) @ design + ridge, design.T @ (trust * estimate)
        )
        self.centres = self.basis @ slopes
        deviation = estimate - level - self.centres
        used = np.flatnonzero(information > 1e-6)
        used = used[:: max(len(used) // 20_000, 1)]
        variance = 1 / information[used, None] + _SPREADS**2
        evidence = -(np.log(variance) + deviation[used, None] ** 2 / variance).sum(0) / 2
        # The posterior mean, since a field of few codes says little about its own spread.
        belief = np.exp(evidence - evidence.max()) * np.sqrt(_SPREADS) * np.exp(-_SPREADS)
        self.spread = float(np.exp(np.average(np.log(_SPREADS), weights=belief)))
        return level, self.centres + deviation * information / (information + self.spread**-2)


class _Trend(_Term):
    """A random walk over click time, beside noise that each period has to itself.

    An immature period's rate is scaled up from its early conversions, and real delays quicken and
    slow from week to week. So the less of a period has arrived, the less it is believed.
    """

    def __init__(self, elapsed: Floats, curve: DelayCurve) -> None:
        step = max(float(elapsed.max()) / _PERIODS, curve.clock.resolution)
        self.step = float(np.ceil(step)) if step > 0.5 else step
        index = np.maximum(np.ceil(elapsed / self.step) - 1, 0).astype(np.intp)
        super().__init__(index, int(index.max()) + 1)
        self.times = (np.arange(len(self.values)) + 0.5) * self.step
        arrived = np.maximum(curve.arrived(self.times), 1e-3)
        doubt = _PACE_NOISE * np.sqrt((1 - arrived) / arrived)
        apart = np.abs(np.subtract.outer(self.times, self.times)) / curve.quantile(0.5)
        self.pace = np.outer(doubt, doubt) * np.exp(-apart)

    def posterior(self, estimate: Floats, information: Floats) -> tuple[float, Floats]:
        time = np.arange(len(estimate)) / len(estimate)
        walk, best = np.minimum.outer(time, time), (-np.inf, 0.0, np.zeros(len(time)))
        for size in (0.0, 0.05, 0.1, 0.2, 0.4, 0.8, 1.6):
            for noise in (0.0, 0.03, 0.06, 0.12, 0.25):
                covariance = 1 + size**2 * walk + self.pace + np.diag(1 / information + noise**2)
                solved = np.linalg.solve(covariance, estimate)
                # A drift must beat none clearly: the newest rows, which set it, say the least.
                evidence = -(np.linalg.slogdet(covariance)[1] + estimate @ solved) / 2 - 2 * (
                    size > 0
                )
                if evidence > best[0]:
                    best = evidence, solved.sum(), size**2 * walk @ solved
        return best[1], best[2]

    def pairs(self) -> list[list[float]]:
        if np.abs(self.values).max() < 1e-9:
            return []
        return np.column_stack([self.times, self.values - self.values[0]]).tolist()
