"""The search for pairs of fields that need an effect for each combination of their values."""

import math
from collections.abc import Mapping
from itertools import combinations

from defcvr.data.table import Floats, Index
from defcvr.estimators.additive.backfitting import Backfit
from defcvr.estimators.additive.clumps import Cells
from defcvr.estimators.additive.effects import Effects

Pair = tuple[int, int]
_MOST_PAIRS, _MOST_TRIES = 8, 24
_LEAST_GAIN = 3.0
"""In log marginal likelihood. By chance, about one pair in a hundred gains this much, so
among more than 50 pairs it takes more."""


def find_pairs(
    fitted: Backfit,
    fields: Mapping[int, Effects],
    relevance: Mapping[int, float],
    days: Index | None,
    shares: Floats,
) -> dict[Pair, Effects]:
    """Greedily adds pairs to the fit.

    Finding a pair's own clumps is slow, so a first ranking allows for the log's main ones only, by
    the rows' `shares`. A gain can only fall as others are added, so each round tries the leader
    again, and takes it if it still leads.
    """
    codes = {at: term.codes() for at, term in fields.items()}
    sizes = {at: term.cells.size for at, term in fields.items()}

    def combined(pair: Pair, days: Index | None) -> Effects:
        first, second = pair
        code = codes[first] * sizes[second] + codes[second]
        return Effects(Cells(code, sizes[first] * sizes[second], days))

    def gain(pair: Pair, term: Effects, score: Floats, information: Floats) -> float:
        # Where most fields are noise, so are most pairs of them.
        return term.gain(score, information) + sum(math.log(relevance[at]) for at in pair)

    pairs = [(a, b) for a, b in combinations(fields, 2) if sizes[a] * sizes[b] <= 2 * len(shares)]
    least = _LEAST_GAIN + math.log(max(len(pairs) / 50, 1))
    derivatives = fitted.derivatives()
    discounted = [shares * each for each in derivatives]
    gains = {pair: gain(pair, combined(pair, None), *discounted) for pair in pairs}
    tried: dict[Pair, Effects] = {}
    current: set[Pair] = set()
    chosen: dict[Pair, Effects] = {}
    while gains and len(chosen) < _MOST_PAIRS:
        best = max(gains, key=gains.__getitem__)
        if gains[best] <= least:
            break
        if best in current:
            chosen[best] = tried[best]
            fitted.sweep([chosen[best]], 2)
            derivatives, current = fitted.derivatives(), set()
            del gains[best]
        elif best in tried or len(tried) < _MOST_TRIES:
            tried[best] = tried.get(best) or combined(best, days)
            gains[best] = gain(best, tried[best], *derivatives)
            current.add(best)
        else:
            del gains[best]
    return chosen
