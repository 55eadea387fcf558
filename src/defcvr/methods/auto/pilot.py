"""A quick additive fit that finds how much to trust each field.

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
from defcvr.methods.auto.terms import Effects, Smooth, Sparsity

_MOST_ROWS = 1_000_000
_SWEEPS = 8
_PAIRED_FIELDS, _MOST_PAIRS = 20, 8
_LEAST_GAIN = 3.0
"""In log marginal likelihood. By chance, about one pair in a hundred gains this much, so
among more than 50 pairs it takes more."""


@dataclass(frozen=True)
class Prior:
    """What the pilot found. The arrays have an element for each code of each field, in order.

    Attributes:
        effects: The pilot's own estimates, a good start.
        spreads: Each field's standard deviation around `centres`.
        pairs: Fields that interact. Their combinations follow the fields in the arrays.
        relevance: For each field, how likely it is to matter to the delay: as likely as to the
            rate, and no less so than fields in general.
        rows: How many clicks the rows are worth.
    """

    intercept: float
    effects: Floats
    centres: Floats
    spreads: list[float]
    pairs: tuple[tuple[int, int], ...]
    relevance: list[float]
    rows: float
    sizes: tuple[int, ...]

    def cvr(self, codes: Codes) -> Floats:
        """The pilot's own prediction, without its pairs."""
        starts = np.cumsum([0, *self.sizes[:-1]])
        return expit(
            self.intercept + sum(self.effects[s + c] for s, c in zip(starts, codes.T, strict=True))
        )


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
    return Prior(
        fitted.intercept,
        np.concatenate([field.values for field in effects]),
        np.concatenate([field.centres for field in effects]),
        [field.spread for field in effects],
        tuple(pairs),
        relevance,
        float(weight.sum()) * rows / len(table),
        encoder.sizes,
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
