"""Plain cross-entropy, on three choices of rows and labels."""

from defcvr.data.dataset import Dataset
from defcvr.data.labels import eventual_rows, mature_rows
from defcvr.data.table import Table
from defcvr.delays.base import Delay


class Ignored(Delay):
    """Takes every conversion that has not arrived for a negative."""

    corrects = False


class Mature(Ignored):
    """Trains only on rows older than the window, whose labels are final."""

    def rows(self, data: Dataset) -> Table:
        table = mature_rows(data)
        self.facts["train/mature_rows"] = len(table)
        return table


class Oracle(Ignored):
    """Trains on eventual labels. No one has them in practice: this is a bound, not a method."""

    def rows(self, data: Dataset) -> Table:
        return eventual_rows(data)
