"""Other choices of rows and labels to train on than all rows as they were seen."""

from dataclasses import replace

import numpy as np

from defcvr.data.dataset import Dataset
from defcvr.data.table import Table
from defcvr.errors import NotApplicableError


def mature_rows(data: Dataset) -> Table:
    """The rows older than the window, whose labels are final."""
    table = data.train.take(np.flatnonzero(data.train.elapsed >= data.clock.maturity))
    if not table.converted.any():
        raise NotApplicableError(
            "delay=mature needs conversions among rows older than the window, and there are "
            "none. Use a shorter dataset.window, a longer log, or method=auto."
        )
    return table


def eventual_rows(data: Dataset) -> Table:
    """All rows, with the labels that they will have in the end."""
    if data.eventual is None:
        raise NotApplicableError(
            "The oracle needs the eventual label of every training row. "
            "Set dataset.as_of at least one window before the log ends."
        )
    final = np.full_like(data.train.elapsed, np.inf)
    return replace(data.train, converted=data.eventual, elapsed=final)
