"""Intervals from resampling the test rows."""

from collections.abc import Callable

import numpy as np

from defcvr.data.table import Floats

_REPEATS = 200
_BLOCKS = 20_000


def bootstrap(statistic: Callable[[Floats], Floats], rows: int, level: float = 0.95) -> Floats:
    """The lower and upper bounds, stacked, of each element of `statistic(times each row counts)`.

    Calls with as many rows resample alike, so differences within one statistic are paired.
    """
    random = np.random.default_rng(0)
    # Resampling random blocks of rows is as valid as resampling rows, and draws far fewer numbers.
    blocks = min(rows, _BLOCKS)
    block = random.permutation(rows) % blocks
    counts = random.multinomial(blocks, np.full(blocks, 1 / blocks), _REPEATS).astype(float)
    draws = [statistic(count[block]) for count in counts]
    return np.nanquantile(draws, [(1 - level) / 2, (1 + level) / 2], axis=0)
