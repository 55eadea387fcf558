"""Means, paired tests and the correction for making several."""

import math
from collections.abc import Collection, Sequence


def mean_and_error(values: Collection[float]) -> tuple[float, float | None]:
    """The mean and its standard error, which one value does not have."""
    count = len(values)
    mean = math.fsum(values) / count
    if count == 1:
        return mean, None
    return mean, math.hypot(*(value - mean for value in values)) / math.sqrt(count * (count - 1))


def paired_p_value(differences: Collection[float]) -> float | None:
    """The two-sided t-test that the mean difference is 0.

    None if there is nothing to measure chance by: a single pair, or differences that are all
    alike, as when the seed changes neither method.
    """
    from scipy.special import stdtr  # Slow to import, and the summary of a sweep tests nothing.

    if len(differences) < 2:
        return None
    mean, error = mean_and_error(differences)
    if not error or error < 1e-12:
        return None
    return float(2 * stdtr(len(differences) - 1, -abs(mean / error)))


def holm(p_values: Sequence[float]) -> list[float]:
    """Holm's adjusted p-values, in the given order."""
    adjusted, floor = list(p_values), 0.0
    for rank, index in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        floor = adjusted[index] = max(floor, min(1.0, (len(p_values) - rank) * p_values[index]))
    return adjusted
