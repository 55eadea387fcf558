"""Rows as tensors."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from defcvr.data.table import Codes, Index, Table


@dataclass
class Batch:
    """Rows of a `Table`. Every column is `(rows, 1)`, to broadcast against `(rows, trials)`.

    Attributes:
        codes: `(rows, fields)`.
        delay: NaN where no conversion has been seen, so that a loss cannot use it by mistake.
        unobserved: The codes of a sample of unobserved rows, if the method asked for one.
    """

    codes: Tensor
    converted: Tensor
    delay: Tensor
    elapsed: Tensor
    weight: Tensor | None
    propensity: Tensor | None
    columns: dict[str, Tensor]
    unobserved: Tensor | None = None

    @classmethod
    def of(cls, table: Table, index: Index | slice = slice(None)) -> "Batch":
        def column(values: NDArray[np.generic]) -> Tensor:
            return torch.from_numpy(np.require(values[index], requirements="W"))[:, None]

        return cls(
            as_tensor(table.codes(index)),
            column(table.converted),
            column(table.delay),
            column(table.elapsed),
            None if table.weight is None else column(table.weight),
            None if table.propensity is None else column(table.propensity),
            {name: column(values) for name, values in table.columns.items()},
        )

    def shifted(self, logit: Tensor) -> Tensor:
        """The logit plus the column `offset`, which holds what is known and need not be learned."""
        return logit + self.columns["offset"] if "offset" in self.columns else logit

    def mean(self, values: Tensor) -> Tensor:
        """The mean over rows, per trial. Training weights are scaled to average 1."""
        return (values if self.weight is None else values * self.weight).mean(0)


def as_tensor(codes: Codes) -> Tensor:
    """Codes as int64, stored field by field, which is the order in which embeddings read them."""
    return torch.from_numpy(codes.astype(np.int64, order="F"))
