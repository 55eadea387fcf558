"""A quick additive fit that finds how much to trust each field, and how the rate drifts.

Each code's effect is taken as normal around a smooth function of the code (of its frequency for
text, of its rank for numbers), with a variance for each field. Backfitting alternates Newton
steps on the effects with maximum marginal likelihood for those priors (empirical Bayes).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np
from scipy.special import expit, logit

from defcvr.data.curve import DelayCurve
from defcvr.data.encoder import Encoder, Numeric
from defcvr.data.table import Flags, Floats, Table
from defcvr.methods.auto.terms import Effects, Term, Trend

_MOST_ROWS = 1_000_000
_SWEEPS = 8
_PAIRED_FIELDS, _MOST_PAIRS = 20, 8
_LEAST_GAIN = 3.0
"""In log marginal likelihood. By chance, about one pair in a hundred gains this much."""


@dataclass(frozen=True)
class Prior:
    """What the pilot found. The arrays have an element for each code of each field, in order.

    Attributes:
        effects: The pilot's own estimates, a good start.
        spreads: Each field's standard deviation around `centres`.
        pairs: Fields that interact. Their combinations follow the fields in the arrays.
        drift: Elapsed times, each with the logit then less the logit at the cut-off.
        rows: What the weighted rows are worth in unweighted ones.
    """

    intercept: float
    effects: Floats
    centres: Floats
    spreads: list[float]
    pairs: tuple[tuple[int, int], ...]
    drift: list[list[float]]
    rows: float


def find_prior(table: Table, encoder: Encoder, curve: DelayCurve | None, drifts: bool) -> Prior:
    """`curve` says how much of each row's conversion has had time to show; None, all of it."""
    rows = len(table)
    if rows > _MOST_ROWS:
        table = table.take(table.sample(_MOST_ROWS))
    weight = table.population_weight()
    weight = np.ones(len(table)) if weight is None else weight * (weight.sum() / (weight @ weight))
    arrived = curve.arrived(table.elapsed) if curve else np.ones(len(table))
    codes = np.ascontiguousarray(table.codes().T, np.intp)
    effects = [
        Effects(column, field.size, "rank" if isinstance(field, Numeric) else "frequency")
        for column, field in zip(codes, encoder.fields, strict=False)
    ]
    trend = Trend(table.elapsed, curve) if drifts and curve else None
    # Coarse fields go first, so that they take what they share with the fields nested in them.
    terms: list[Term] = [*filter(None, [trend]), *sorted(effects, key=lambda e: len(e.values))]
    fitted = _Backfit(table.converted, arrived, weight)
    fitted.sweep(terms, _SWEEPS)
    pairs = _add_pairs(fitted, effects)
    if pairs:
        effects += pairs.values()
        fitted.sweep([*terms, *pairs.values()], _SWEEPS // 2)
    return Prior(
        fitted.intercept + (trend.values[0] if trend else 0),
        np.concatenate([field.values for field in effects]),
        np.concatenate([field.centres for field in effects]),
        [field.spread for field in effects],
        tuple(pairs),
        trend.drift() if trend else [],
        float(weight.sum()) * rows / len(table),
    )


def score_and_information(
    cvr: Floats, converted: Flags, arrived: Floats, weight: Floats
) -> tuple[Floats, Floats]:
    """Of each row's logit, if the row has converted with chance `cvr * arrived`."""
    seen = cvr * arrived
    gain = weight * (1 - cvr) / (1 + 1e-12 - seen)
    return gain * (converted - seen), gain * seen * (1 - cvr)


class _Backfit:
    def __init__(self, converted: Flags, arrived: Floats, weight: Floats) -> None:
        self.rows = converted, arrived, weight
        self.intercept = float(logit(np.clip(weight @ converted / (weight @ arrived), 1e-6, 0.99)))
        self.logits = np.full(len(weight), self.intercept)

    def derivatives(self) -> tuple[Floats, Floats]:
        return score_and_information(expit(self.logits), *self.rows)

    def sweep(self, terms: Sequence[Term], times: int) -> None:
        for term in [*terms] * times:
            shift, change = term.update(*self.derivatives())
            self.intercept += shift
            self.logits += (change + shift).take(term.index)


def _add_pairs(fitted: _Backfit, effects: list[Effects]) -> dict[tuple[int, int], Effects]:
    """Greedily adds the pairs of fields whose combinations explain what the fields alone do not."""

    def combined(pair: tuple[int, int]) -> Effects:
        first, second = effects[pair[0]], effects[pair[1]]
        width = len(second.values)
        return Effects(first.index * width + second.index, len(first.values) * width)

    strongest = np.argsort([-term.values.take(term.index[:10_000]).std() for term in effects])
    candidates = [
        (first, second)
        for first, second in combinations(sorted(strongest[:_PAIRED_FIELDS].tolist()), 2)
        if len(effects[first].values) * len(effects[second].values) <= 2 * len(fitted.logits)
    ]
    chosen: dict[tuple[int, int], Effects] = {}
    while candidates and len(chosen) < _MOST_PAIRS:
        derivatives = fitted.derivatives()
        gains = {pair: combined(pair).gain(*derivatives) for pair in candidates}
        ranked = sorted(candidates, key=gains.__getitem__, reverse=True)
        candidates = [pair for pair in ranked[: 2 * _MOST_PAIRS] if gains[pair] > _LEAST_GAIN]
        if candidates:
            best = candidates.pop(0)
            chosen[best] = combined(best)
            fitted.sweep([chosen[best]], 2)
    return chosen
