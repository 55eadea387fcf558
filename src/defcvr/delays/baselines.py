"""Plain cross-entropy, on three choices of rows and labels."""

from dataclasses import replace

import numpy as np

from defcvr.data.dataset import Dataset
from defcvr.data.table import Table
from defcvr.delays.base import Delay
from defcvr.errors import NotApplicableError


class Ignored(Delay):
    """Takes every conversion that has not arrived for a negative."""

    corrects = False


class Mature(Ignored):
    """Trains only on rows older than the window, whose labels are final."""

    def rows(self, data: Dataset) -> Table:
        table = data.train.take(np.flatnonzero(data.train.elapsed >= self.clock.maturity))
        if not table.converted.any():
            raise NotApplicableError(
                "delay=mature needs conversions among rows older than the window, and there are "
                "none. Use a shorter dataset.window, a longer log, or method=auto."
            )
        self.facts["train/mature_rows"] = len(table)
        return table


class Oracle(Ignored):
    """Trains on eventual labels. No one has them in practice: this is a bound, not a method."""

    def rows(self, data: Dataset) -> Table:
        if data.eventual is None:
            raise NotApplicableError(
                "The oracle needs the eventual label of every training row. "
                "Set dataset.as_of at least one window before the log ends."
            )
        final = np.full_like(data.train.elapsed, np.inf)
        return replace(data.train, converted=data.eventual, elapsed=final)
