"""Diagnostics of row weights."""

import numpy as np

from defcvr.data.table import Floats


def effective_rows(weights: Floats) -> float:
    """Kish's effective sample size: how many unweighted rows these are worth."""
    return float(weights.sum(dtype=np.float64) ** 2 / np.square(weights).sum(dtype=np.float64))


def describe_weights(name: str, weights: Floats) -> dict[str, float]:
    figures = {"min": weights.min(), "max": weights.max(), "ess": effective_rows(weights)}
    return {f"train/{name}_{key}": float(value) for key, value in figures.items()}
