"""The trial axis. Every parameter's last axis runs over trials, and no operation mixes them."""

from defcvr.stacking.adam import StackedAdam
from defcvr.stacking.batch import Batch
from defcvr.stacking.layers import (
    Dense,
    Embedding,
    Linear,
    Tower,
    floats_per_row,
    pairwise,
    rows_at_once,
)
from defcvr.stacking.setup import Setup, seeded
from defcvr.system.threads import avoid_openmp_clash

avoid_openmp_clash()  # Every part that uses torch imports this package first.

__all__ = [
    "Batch",
    "Dense",
    "Embedding",
    "Linear",
    "Setup",
    "StackedAdam",
    "Tower",
    "floats_per_row",
    "pairwise",
    "rows_at_once",
    "seeded",
]
