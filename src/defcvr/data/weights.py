"""Diagnostics of row weights."""

import numpy as np

from defcvr.data.table import Floats


def describe_weights(name: str, weights: Floats) -> dict[str, float]:
    """The range, and Kish's effective sample size: how many unweighted rows they are worth."""
    effective = weights.sum(dtype=np.float64) ** 2 / np.square(weights).sum(dtype=np.float64)
    figures = {"min": weights.min(), "max": weights.max(), "ess": effective}
    return {f"train/{name}_{key}": float(value) for key, value in figures.items()}
