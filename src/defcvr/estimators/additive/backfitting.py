"""The pilot: a quick additive fit that finds how much to trust each field.

Each code's effect is taken as normal around a smooth function of the code (of its frequency for
text, of its rank for numbers), with a variance for each field. Backfitting alternates Newton
steps on the effects with maximum marginal likelihood for those priors (empirical Bayes). In a log,
the rows of one value and day count as a clump.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np
from scipy.special import expit, logit

from defcvr.data.encoder import Encoder, Numeric
from defcvr.data.table import Flags, Floats, Index, Table
from defcvr.data.weights import evidence_weights
from defcvr.estimators.additive.clumps import Cells, click_days
from defcvr.estimators.additive.effects import Effects, Smooth, Sparsity
from defcvr.serving.members import Additive

_MOST_ROWS = 1_000_000
"""A larger sample hardly changes the priors, and training refines the effects on all rows."""
_SWEEPS = 8
"""Over all fields. It is enough for a start, which training then finishes."""
_PAIRED_FIELDS, _SCREENED_PAIRS, _MOST_PAIRS = 20, 40, 8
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
        design_effects: For each code of each table, how many times its rows overstate their
            evidence by coming in clumps.
        clumps: The field whose clumps cost the most evidence, and their variance.
        relevance: For each field, how likely it is to matter to the delay: as likely as to the
            rate, and no less so than fields in general.
        rows: How many clicks the rows are worth.
    """

    estimate: Additive
    centres: Additive
    spreads: list[float]
    design_effects: Floats
    clumps: tuple[int, float]
    relevance: list[float]
    rows: float

    @property
    def pairs(self) -> tuple[tuple[int, int], ...]:
        return self.estimate.pairs

    @property
    def precisions(self) -> Floats:
        """For each code, the penalty that shrinks a fit to all rows as far as the clumps demand."""
        sizes = [table.size for table in self.estimate.tables.values()]
        return np.repeat(np.array(self.spreads) ** -2, sizes) * self.design_effects

    def clump_weights(self, table: Table, information: Floats) -> Floats:
        """Row weights with the mean 1, for a learner that cannot allow for clumps itself."""
        at, variance = self.clumps
        cells = Cells(table.field(at), self.estimate.sizes[at], click_days(table))
        cells.variance = variance
        weight = cells.share(cells.sums(information)).take(cells.index)
        return weight / weight.mean()


Arrived = Callable[[Table], Floats]
"""How much of each row's conversion has had time to show."""


def find_prior(
    table: Table, encoder: Encoder, arrived: Arrived, is_log: bool, pairs: bool = True
) -> Prior:
    """With `pairs`, it also looks for fields that interact.

    In a log, effects do not follow a value's frequency. Buyers come back, so the frequency is
    partly an outcome, and a new customer would be rated like one who never bought.
    """
    rows = len(table)
    if rows > _MOST_ROWS:
        table = table.take(table.sample(_MOST_ROWS))
    weight, days = evidence_weights(table), click_days(table) if is_log else None
    text: Smooth = None if is_log else "frequency"
    effects = [
        Effects(Cells(column, field.size, days), "rank" if isinstance(field, Numeric) else text)
        for column, field in zip(table.codes().T, encoder.fields, strict=False)
    ]
    # Coarse fields go first, so that they take what they share with the fields nested in them.
    terms = sorted(effects, key=lambda e: len(e.values))
    fitted = Backfit(table.converted, arrived(table), weight, table.columns.get("offset", 0.0))
    for _ in range(_SWEEPS):
        fitted.sweep(terms, 1)
        fitted.sparsity = Sparsity.of(terms)
    relevance = [max(term.relevance, fitted.sparsity.own) for term in effects]
    paired = _add_pairs(fitted, effects, relevance, days) if pairs else {}
    if paired:
        effects += paired.values()
        fitted.sweep([*terms, *paired.values()], _SWEEPS // 2)
    values = np.concatenate([term.values for term in effects])
    centres = np.concatenate([term.centres for term in effects])
    curvature = fitted.derivatives()[1] * (rows / len(table))
    design = [term.design_effects(curvature) for term in effects]
    kept = [curvature @ (1 / design[at]).take(effects[at].codes()) for at in range(len(terms))]
    clumped = int(np.argmin(kept))
    return Prior(
        Additive.from_vector(fitted.intercept, values, encoder.sizes, tuple(paired)),
        Additive.from_vector(0.0, centres, encoder.sizes, tuple(paired)),
        [term.spread for term in effects],
        np.concatenate(design),
        (clumped, effects[clumped].cells.variance),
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


class Backfit:
    """The logits of some rows, which terms improve in turn."""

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
            self.logits += change


def _add_pairs(
    fitted: Backfit, effects: list[Effects], relevance: list[float], days: Index | None
) -> dict[tuple[int, int], Effects]:
    """Greedily adds the pairs of fields whose combinations explain what the fields alone do not."""

    def combined(pair: tuple[int, int], days: Index | None) -> Effects:
        first, second = (len(effects[at].values) for at in pair)
        return Effects(Cells(codes[pair[0]] * second + codes[pair[1]], first * second, days))

    def ranked(
        pairs: list[tuple[int, int]], days: Index | None, most: int
    ) -> list[tuple[int, int]]:
        derivatives = fitted.derivatives()
        # Where most fields are noise, so are most pairs of them.
        gains = {
            pair: combined(pair, days).gain(*derivatives)
            + sum(math.log(relevance[at]) for at in pair)
            for pair in pairs
        }
        return [p for p in sorted(pairs, key=gains.__getitem__)[::-1][:most] if gains[p] > least]

    strongest = np.argsort([-term.values.take(term.codes(slice(10_000))).std() for term in effects])
    codes = {at: effects[at].codes() for at in sorted(strongest[:_PAIRED_FIELDS].tolist())}
    candidates = [
        (first, second)
        for first, second in combinations(codes, 2)
        if len(effects[first].values) * len(effects[second].values) <= 2 * len(fitted.logits)
    ]
    chosen: dict[tuple[int, int], Effects] = {}
    least = _LEAST_GAIN + math.log(max(len(candidates) / 50, 1))
    if days is not None:  # Finding the clumps is slow, and allowing for them only lowers a gain.
        candidates = ranked(candidates, None, _SCREENED_PAIRS)
    while len(chosen) < _MOST_PAIRS and (candidates := ranked(candidates, days, 2 * _MOST_PAIRS)):
        best = candidates.pop(0)
        chosen[best] = combined(best, days)
        fitted.sweep([chosen[best]], 2)
    return chosen
