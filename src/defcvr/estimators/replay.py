"""A log as of an earlier day, so that a choice can be judged on the clicks that followed."""

from dataclasses import replace

import numpy as np

from defcvr.data.dataset import Dataset
from defcvr.data.earlier import EarlierCutoff
from defcvr.data.weights import worth

_LATER_SHARE = 0.15
"""Of the evidence, for the later clicks: enough to measure slopes, and most is left to fit on."""
_LEAST_CONVERSIONS = 100
"""On either side of the earlier day. With fewer, a slope is mostly noise."""


def replayed(data: Dataset) -> Dataset | None:
    """The log as of an earlier day, with the later clicks to validate on; None if too small."""
    table = data.train
    if table.weight is not None:
        table = table.take(np.flatnonzero(table.weight))
    order = np.argsort(table.elapsed)
    shown = np.cumsum(data.curve.arrived(table.elapsed[order]) * worth(table)[order])
    place = min(np.searchsorted(shown, _LATER_SHARE * shown[-1]), len(table) // 3)
    deadline = float(table.elapsed[order[place]])
    recent = table.elapsed <= deadline + data.clock.resolution / 2
    if min(table.converted[recent].sum(), table.converted[~recent].sum()) < _LEAST_CONVERSIONS:
        return None
    replay = EarlierCutoff.of(table, data.curve, deadline)
    earlier = replace(
        table,
        converted=table.converted & ~replay.missed,
        delay=np.where(replay.missed, np.float32(np.nan), table.delay),
        elapsed=table.elapsed - np.float32(deadline),
    ).take(np.flatnonzero(replay.kept))
    if earlier.converted.sum() < _LEAST_CONVERSIONS:
        return None
    later = table.take(np.flatnonzero(~replay.kept))
    return replace(data, train=earlier, validation=later, eventual=None)
