"""How a log's counts, period by period, stray from what a model expects.

Each function takes the recorded and the expected counts and the variance that chance gives them,
the latest period first.
"""

from itertools import product

import numpy as np
from scipy.linalg import cho_factor, cho_solve, toeplitz
from scipy.special import softmax

from defcvr.data.table import Floats

_TRENDS, _WALKS, _JOLTS = (0, 0.002, 0.006, 0.02), (0, 0.005, 0.015, 0.05), (0, 0.04, 0.12, 0.35)
"""Standard deviations, as shares of the level: of its trend per period, of its lasting steps, and
of a single period's own effect."""


def level(
    recorded: Floats, expected: Floats, noise: Floats, shared: Floats
) -> tuple[Floats, Floats]:
    """The mean and the covariance of the true `recorded / expected` of each period.

    That ratio is a constant plus a trend, a random walk and jolts. The answer averages over their
    sizes, each by its likelihood, so a steady log gives its overall ratio and a moving one the
    recent ratio.

    Args:
        shared: The covariance of further noise in the expected counts.
    """
    overall = (recorded.sum() + 0.5) / (expected.sum() + 0.5)
    expected, noise = expected * overall, np.diag(noise * overall + 1e-6) + shared * overall**2
    age = np.arange(len(expected), dtype=float)
    means, covariances, evidence = [], [], []
    for trend, walk, jolt in product(_TRENDS, _WALKS, _JOLTS):
        prior = 1 + trend**2 * np.outer(age, age) + walk**2 * np.minimum.outer(age, age)
        prior += jolt**2 * np.eye(len(age))
        cross = expected[:, None] * prior
        root = cho_factor(cross * expected + noise)
        surprise = cho_solve(root, recorded - expected)
        means.append(1 + surprise @ cross)
        covariances.append(prior - cross.T @ cho_solve(root, cross))
        evidence.append(-surprise @ (recorded - expected) / 2 - np.log(np.diag(root[0])).sum())
    belief = softmax(evidence)
    mean = belief @ means
    covariance = np.tensordot(belief, covariances, 1) + np.cov(
        np.transpose(means), aweights=belief, bias=True
    )
    return overall * np.maximum(mean, 0.02), overall**2 * covariance


def excess(recorded: Floats, expected: Floats, noise: Floats, size: int) -> Floats:
    """The covariance of `recorded / expected` among any `size` periods in a row, beyond chance."""
    products, scale = (
        np.correlate(part, part, "full")[len(part) - 1 :]
        for part in (recorded - expected, expected)
    )
    products[0] -= noise.sum()
    # Long lags have few pairs behind them, and fade out.
    fade = np.maximum(1 - np.arange(len(products)) / (len(products) / 2), 0)
    lags = fade * products / np.maximum(scale, max(scale[0] / 2, 1e-12))
    return toeplitz(np.pad(lags, (0, size))[:size])
