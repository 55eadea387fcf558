"""Row weights: what they are worth as evidence, and their diagnostics."""

from typing import SupportsFloat

import numpy as np

from defcvr.data.curve import estimate_curve
from defcvr.data.table import Clock, Flags, Floats, Table

_SAMPLING_RATES = 20
_PEERS, _HEAVY = 5, 100
"""A row is heavy if it weighs over 100 times as much as the fifth heaviest with its label."""


def click_counts(weight: Floats | None, propensity: Floats | None = None) -> Floats | None:
    """How many clicks each row is worth as evidence about the population; None for one each.

    A weight is the number of clicks that its row stands for, but small weights are scaled up to
    their effective sample size, since a row is an observation. Inverse propensities only shift
    the worth among the rows, and lower its sum as Kish's formula says.
    """
    count = None
    if weight is not None:
        count = weight.astype(np.float64)
        count *= max(count.sum() / max(count @ count, 1e-300), 1)
    if propensity is None:
        return count
    shifted = (1.0 if count is None else count) / propensity.astype(np.float64)
    return shifted * (shifted.sum() / (shifted / propensity).sum())


def worth(table: Table) -> Floats:
    """The `click_counts` of a table's rows."""
    count = click_counts(table.weight, table.propensity)
    return np.ones(len(table)) if count is None else count


def thinning_noise(rate: SupportsFloat, converted: SupportsFloat, waiting: SupportsFloat) -> float:
    """How many times more a rate `p` varies in a weighted sample: `r1 (1 - p) + r0 p`.

    One in `r1` of the `converted` rows was drawn, and one in `r0` of those `waiting`.
    """
    return float(converted) * (1 - float(rate)) + float(waiting) * float(rate)


def sampling_noise(table: Table) -> float:
    """The `thinning_noise` of a table in which only a sample of the unconverted rows was kept.

    Such rows share a few weights, whereas counts of clicks have many, and add no noise.
    """
    if table.weight is None or table.noise:
        return table.noise or 1.0
    seen, waiting = table.weight[table.converted], table.weight[~table.converted]
    if not seen.any() or len(np.unique(waiting)) > min(_SAMPLING_RATES, len(waiting) / 10):
        return 1.0
    rate = np.average(table.converted, weights=table.weight)
    return max(thinning_noise(rate, 1, waiting.mean() / seen.mean()), 1.0)


def evidence_weights(table: Table) -> Floats:
    """Each row's weight in a log likelihood."""
    return worth(table) / sampling_noise(table)


def tempered(weight: Floats | None, delay: Floats, elapsed: Floats, clock: Clock) -> Floats | None:
    """The weights, with a limit on each heavy row that alone makes its day's rate absurd.

    Such a row is a bot or a slip. A heavy row that fits its day, such as the unconverted clicks of
    a mailing in a log of counts, keeps its weight.
    """
    if weight is None:
        return None
    converted: Flags = ~np.isnan(delay)
    limited = weight.copy()
    for rows in (converted, ~converted):
        if len(peers := weight[rows & (weight > 0)]) > _PEERS:
            limited[rows] = np.minimum(weight[rows], _HEAVY * np.partition(peers, -_PEERS)[-_PEERS])
    heavy = np.flatnonzero(limited < weight)
    if not len(heavy) or not converted.any():
        return weight
    arrived = estimate_curve(delay, elapsed, clock, limited).arrived(elapsed)
    due = arrived * (limited @ converted) / (limited @ arrived)
    for row in heavy:
        day = np.ceil(elapsed) == np.ceil(elapsed[row])
        whole, without = (
            abs(np.log((each[day] @ converted[day] + 1) / (each[day] @ due[day] + 1)))
            for each in (weight, limited)
        )
        if whole < without + np.log(2):
            limited[row] = weight[row]
    return limited


def effective_rows(weights: Floats) -> float:
    """Kish's effective sample size: how many unweighted rows these are worth."""
    return float(weights.sum(dtype=np.float64) ** 2 / np.square(weights).sum(dtype=np.float64))


def effective_share(propensity: Floats) -> float:
    """The `effective_rows` of the weights 1 / propensity, as a share of the rows."""
    return effective_rows(1 / propensity.astype(np.float64)) / len(propensity)


def describe_weights(name: str, weights: Floats) -> dict[str, float]:
    figures = {"min": weights.min(), "max": weights.max(), "ess": effective_rows(weights)}
    return {f"train/{name}_{key}": float(value) for key, value in figures.items()}
