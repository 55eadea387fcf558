"""The pilot: a quick additive fit that finds how much to trust each field.

Each code's effect is taken as normal around a smooth function of the code (of its frequency for
text, of its rank for numbers), with a variance for each field. Backfitting alternates Newton
steps on the effects with maximum marginal likelihood for those priors (empirical Bayes).
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np
from scipy.special import expit, logit

from defcvr.data.curve import DelayCurve
from defcvr.data.encoder import Encoder, Numeric
from defcvr.data.table import Codes, Flags, Floats, Table
from defcvr.data.weights import sampling_noise, worth
from defcvr.estimators.additive.effects import Effects, Smooth, Sparsity
from defcvr.serving.members import Additive

_MOST_ROWS = 1_000_000
"""A larger sample hardly changes the priors, and training refines the effects on all rows."""
_SWEEPS = 8
"""Over all fields. It is enough for a start, which training then finishes."""
_PAIRED_FIELDS, _MOST_PAIRS = 20, 8
"""Only the strongest fields are tried in pairs, as the search grows with their square."""
_LEAST_GAIN = 3.0
"""In log marginal likelihood. By chance, about one pair in a hundred gains this much, so
among more than 50 pairs it takes more."""


@dataclass(frozen=True)
class Prior:
    """What the pilot found.

    Attributes:
        estimate: The pilot's own effects, a good start. It has a table for each field, and then
            one for each pair of fields that interact.
        centres: What those effects are shrunk towards.
        spreads: Each table's standard deviation around its centres.
        relevance: For each field, how likely it is to matter to the delay: as likely as to the
            rate, and no less so than fields in general.
        rows: How many clicks the rows are worth.
    """

    estimate: Additive
    centres: Additive
    spreads: list[float]
    relevance: list[float]
    rows: float

    @property
    def pairs(self) -> tuple[tuple[int, int], ...]:
        return self.estimate.pairs

    def cvr(self, codes: Codes) -> Floats:
        """The pilot's own prediction, without its pairs."""
        effects = (self.estimate.effect((at,), codes) for at in range(len(self.estimate.sizes)))
        return expit(self.estimate.intercept + sum(effects))


def find_prior(table: Table, encoder: Encoder, curve: DelayCurve | None, is_log: bool) -> Prior:
    """`curve` says how much of each row's conversion has had time to show; None, all of it.

    In a log, effects do not follow a value's frequency. Buyers come back, so the frequency is
    partly an outcome, and a new customer would be rated like one who never bought.
    """
    rows = len(table)
    if rows > _MOST_ROWS:
        table = table.take(table.sample(_MOST_ROWS))
    weight = worth(table) / sampling_noise(table)
    arrived = curve.arrived(table.elapsed) if curve else np.ones(len(table))
    codes = np.ascontiguousarray(table.codes().T, np.intp)
    text: Smooth = None if is_log else "frequency"
    effects = [
        Effects(column, field.size, "rank" if isinstance(field, Numeric) else text)
        for column, field in zip(codes, encoder.fields, strict=False)
    ]
    # Coarse fields go first, so that they take what they share with the fields nested in them.
    terms = sorted(effects, key=lambda e: len(e.values))
    fitted = _Backfit(table.converted, arrived, weight, table.columns.get("offset", 0.0))
    for _ in range(_SWEEPS):
        fitted.sweep(terms, 1)
        fitted.sparsity = Sparsity.of(terms)
    relevance = [max(term.relevance, fitted.sparsity.own) for term in effects]
    pairs = _add_pairs(fitted, effects, relevance)
    if pairs:
        effects += pairs.values()
        fitted.sweep([*terms, *pairs.values()], _SWEEPS // 2)
    values = np.concatenate([term.values for term in effects])
    centres = np.concatenate([term.centres for term in effects])
    return Prior(
        Additive.from_vector(fitted.intercept, values, encoder.sizes, tuple(pairs)),
        Additive.from_vector(0.0, centres, encoder.sizes, tuple(pairs)),
        [term.spread for term in effects],
        relevance,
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
    def __init__(
        self, converted: Flags, arrived: Floats, weight: Floats, offset: Floats | float
    ) -> None:
        self.rows = converted, arrived, weight
        self.intercept = float(logit(np.clip(weight @ converted / (weight @ arrived), 1e-6, 0.99)))
        self.logits = np.full(len(weight), self.intercept) + offset
        self.sparsity = Sparsity()

    def derivatives(self) -> tuple[Floats, Floats]:
        return score_and_information(expit(self.logits), *self.rows)

    def sweep(self, terms: Sequence[Effects], times: int) -> None:
        for term in [*terms] * times:
            shift, change = term.update(*self.derivatives(), self.sparsity)
            self.intercept += shift
            self.logits += (change + shift).take(term.index)


def _add_pairs(
    fitted: _Backfit, effects: list[Effects], relevance: list[float]
) -> dict[tuple[int, int], Effects]:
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
    least = _LEAST_GAIN + math.log(max(len(candidates) / 50, 1))
    while candidates and len(chosen) < _MOST_PAIRS:
        derivatives = fitted.derivatives()
        # Where most fields are noise, so are most pairs of them.
        gains = {
            pair: combined(pair).gain(*derivatives) + sum(math.log(relevance[at]) for at in pair)
            for pair in candidates
        }
        ranked = sorted(candidates, key=gains.__getitem__, reverse=True)
        candidates = [pair for pair in ranked[: 2 * _MOST_PAIRS] if gains[pair] > least]
        if candidates:
            best = candidates.pop(0)
            chosen[best] = combined(best)
            fitted.sweep([chosen[best]], 2)
    return chosen
