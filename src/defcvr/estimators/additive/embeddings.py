"""A factorisation machine's embeddings, by alternating least squares on what a fit has left.

To the second order, an interaction `u_a u_b` of the codes `a` and `b` adds

    S_ab u_a u_b - I_ab (u_a u_b) ** 2 / 2

to the log likelihood, where `S` and `I` sum the score and the information of the rows that have
both. So the rows are read once, and dimensions are then found one after another in those two
tables. Each `u` has a normal posterior, and each field's prior a variance of its own (variational
Bayes), by which a dimension of mere noise shrinks to nothing and ends the search. Codes that
the tables have no room for then get their embeddings from the rows, given those of the others.
"""

import math
from collections.abc import Mapping, Sequence
from itertools import combinations, pairwise

import numpy as np

from defcvr.data.table import Floats, Index, sums
from defcvr.estimators.additive.backfitting import Backfit
from defcvr.serving.factors import Factors
from defcvr.serving.vectors import FieldVectors

_MOST_DIMENSIONS = 8
_MOST_CODES, _CELLS_PER_ROW = 4000, 50
"""Only the codes with the most information are in the tables, so that those stay small."""
_START, _START_SPREAD = 0.3, 1.0
"""The size of the embeddings while the direction is sought, and their prior's. A firmer prior
takes even a strong interaction to 0, if it is of ids with few rows each."""
_SEEKING_SWEEPS, _FITTING_SWEEPS = 5, 10
_LEAST_GAIN = 3.0
"""In the evidence's lower bound, for a further dimension."""


class _Tables:
    """`S` and `I`, over the chosen codes of all fields.

    Attributes:
        chosen: For each field, those codes.
        blocks: For each field, where they stand in the tables.
    """

    def __init__(self, codes: Sequence[Index], score: Floats, information: Floats) -> None:
        held = [sums(column, information) for column in codes]
        count = min(_MOST_CODES, math.isqrt(_CELLS_PER_ROW * len(score)))
        least = np.sort(np.concatenate([np.zeros(count + 1), *held]))[-count - 1]
        self.chosen = [np.flatnonzero(each > least) for each in held]
        self._held = np.concatenate([each[each > least] for each in held])
        edges = np.cumsum([0, *map(len, self.chosen)])
        self.blocks, places = [slice(*ends) for ends in pairwise(edges)], []
        for column, each, chosen in zip(codes, held, self.chosen, strict=True):
            place = np.full(len(each), len(chosen))
            place[chosen] = np.arange(len(chosen))
            places.append(place.take(column))  # One past the last, if a row has none.
        self.score, self.information = np.zeros((2, edges[-1], edges[-1]), np.float32)
        for a, b in combinations(range(len(codes)), 2):
            height, width = len(self.chosen[a]) + 1, len(self.chosen[b]) + 1
            cell = places[a] * width + places[b]
            for table, values in ((self.score, score), (self.information, information)):
                block = sums(cell, values, height * width).reshape(height, width)[:-1, :-1]
                table[self.blocks[a], self.blocks[b]] = block
                table[self.blocks[b], self.blocks[a]] = block.T

    def next_dimension(self, random: np.random.Generator) -> Floats | None:
        """The strongest that is left, which is then taken out of `S`."""
        mean = random.normal(0, _START, len(self.score)).astype(np.float32)
        square, blocks = mean**2, [block for block in self.blocks if block.stop > block.start]
        spread = np.full_like(mean, _START_SPREAD**2)
        for sweep in range(_SEEKING_SWEEPS + _FITTING_SWEEPS):
            for block in blocks:
                variance = 1 / (self.information[block] @ square + 1 / spread[block])
                mean[block] = self._centred(variance * (self.score[block] @ mean), variance, block)
                square[block] = mean[block] ** 2 + variance
                if sweep >= _SEEKING_SWEEPS:
                    spread[block] = square[block].mean()
            if sweep < _SEEKING_SWEEPS:  # As in a power iteration.
                mean *= _START / max(float(mean.std()), 1e-12)
                square = mean**2
        fit = mean @ self.score @ mean / 2 - square @ self.information @ square / 4
        variance = np.maximum(square - mean**2, 1e-12)
        if not fit - np.log(spread / variance).sum() / 2 > _LEAST_GAIN:
            return None
        self.score -= self.information * np.outer(mean, mean)
        return mean

    def _centred(self, mean: Floats, variance: Floats, block: slice) -> Floats:
        """The likeliest embeddings of a field that average 0 over the rows.

        A part that all its codes share would act as a bias of each other field, which the tables
        would count once for each pair.
        """
        held = self._held[block]
        return mean - variance * held * (held @ mean / (held**2 @ variance))


def find_embeddings(
    fitted: Backfit, codes: Mapping[int, Index], sizes: Sequence[int], shares: Floats
) -> Factors | None:
    """Adds them to the fit's sums. None if not even one dimension is worth having.

    Args:
        codes: Those of the fields that may interact, by position.
        shares: How much of each row's evidence counts.
    """
    if len(codes) < 2:
        return None
    columns, (score, information) = [*codes.values()], (shares * x for x in fitted.derivatives())
    tables = _Tables(columns, score, information)
    random = np.random.default_rng(0)
    vectors: list[Floats] = []
    while len(vectors) < _MOST_DIMENSIONS and (found := tables.next_dimension(random)) is not None:
        vectors.append(found)
    if not vectors:
        return None
    table = np.zeros((sum(sizes), len(vectors)), np.float32)
    by_field = np.split(table, np.cumsum(sizes)[:-1])
    terms = np.empty((len(vectors), len(shares)), np.float32)
    for dimension, vector in enumerate(vectors):
        fields = [by_field[at][:, dimension] for at in codes]
        for field, chosen, block in zip(fields, tables.chosen, tables.blocks, strict=True):
            field[chosen] = vector[block]
        terms[dimension] = _complete(fields, tables.chosen, columns, score, information)
        score -= information * terms[dimension]
    scales = _scales(fitted, terms, shares)
    fitted.sums += scales @ terms
    table *= np.sqrt(scales)
    return Factors(FieldVectors(table, tuple(sizes)))


def _complete(
    fields: Sequence[Floats],
    chosen: Sequence[Index],
    columns: Sequence[Index],
    score: Floats,
    information: Floats,
) -> Floats:
    """Fills in one dimension for the codes that were not `chosen`, and gives each row's term.

    That is the sum of `u_a u_b` over the row's pairs of codes.
    """
    total, term = np.zeros((2, len(score)), np.float32)
    for field, column in zip(fields, columns, strict=True):
        own = field.take(column)
        term += own * total
        total += own
    for field, known, column in zip(fields, chosen, columns, strict=True):
        rows = np.flatnonzero(field.take(column) == 0)
        if not (len(rows) and (spread := field @ field / max(len(known), 1))):
            continue
        code, others, held = column[rows], total[rows], information[rows]
        left = sums(code, (score[rows] - held * term[rows]) * others, len(field))
        found = left * spread / (sums(code, held * others**2, len(field)) * spread + 1)
        field += found
        term[rows] += found[code] * others
        total[rows] += found[code]
    return term


def _scales(fitted: Backfit, terms: Floats, shares: Floats) -> Floats:
    """By Fisher scoring on the rows, as the tables count twice what two similar fields share."""
    scales = np.zeros(len(terms))
    for _ in range(3):
        score, information = (
            shares * x for x in fitted.derivatives_at(fitted.sums + scales @ terms)
        )
        centred = terms - (terms @ information / information.sum())[:, None]
        step = np.linalg.lstsq((centred * information) @ centred.T, centred @ score)[0]
        scales = np.clip(scales + step, 0, 1)
    return scales
