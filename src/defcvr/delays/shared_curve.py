"""The censored likelihood with the log's own delay curve, which has nothing to train."""

from torch import Tensor

from defcvr.data.table import Table
from defcvr.delays.base import Delay
from defcvr.delays.censored import shown_loss
from defcvr.stacking import Batch


class SharedCurve(Delay):
    """A row has converted with chance `p F(elapsed)`, where all rows have the same `F`."""

    def prepare(self, table: Table) -> Table:
        return table.with_columns(arrived=self.share_arrived(table))

    def loss(self, logit: Tensor, batch: Batch) -> Tensor:
        return shown_loss(logit, batch.columns["arrived"], batch.converted)
