"""Reading, summing and writing rows of a table, each by the kernel that is fastest at it.

On the CPU, torch's `index_add_` and `index_copy_` go through a wide row number by number, and
its `sort` is over ten times slower than NumPy's. `embedding_bag` and NumPy move whole rows.
"""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_WIDE = 16
"""Floats in a row, from which NumPy writes it faster than torch."""
_WORTH_SORTING = 200_000
"""Floats to add up. With fewer, sorting the rows first costs more than it saves."""


def gather_sums(table: Tensor, index: Tensor) -> Tensor:
    """`table[index].sum(0)`, for an index `(fields, rows)`."""
    fields, shape = index.shape[0], table.shape[1:]
    if fields > 1 and shape.numel() > 1:
        starts = torch.arange(0, index.numel(), fields, dtype=index.dtype, device=index.device)
        return _sum_runs(table, index.T.flatten(), starts).view(-1, *shape)
    if shape.numel() > 1:
        return table.index_select(0, index[0])
    # Torch's one-dimensional kernels are several times faster.
    found = table.flatten().index_select(0, index.flatten())
    return found.view(*index.shape, *shape).sum(0) if fields > 1 else found.view(-1, *shape)


def sum_into_table(index: Tensor, values: Tensor, shape: torch.Size) -> Tensor:
    """The table in which `values[i]` was added to each of the rows `index[:, i]`."""
    values = values.flatten(1).squeeze(1)
    if values.dim() > 1 and values.is_cpu and index.numel() * values.shape[1] > _WORTH_SORTING:
        rows, picks = _sorted(index)
        lengths = np.bincount(rows, minlength=shape[0])
        return _sum_runs(values, picks, torch.from_numpy(lengths.cumsum() - lengths)).view(shape)
    table, repeated = values.new_zeros(shape[0], *values.shape[1:]), [values] * index.shape[0]
    return table.index_add_(0, index.flatten(), _joined(repeated)).view(shape)


def sum_into_sparse(parts: Sequence[tuple[Tensor, Tensor]], shape: torch.Size) -> Tensor:
    """The sum of `sum_into_table` over pairs of an index and its values, as a sparse tensor."""
    rows = _joined([index.flatten() for index, _ in parts])[None].long()
    repeated = [values for index, values in parts for _ in range(index.shape[0])]
    return torch.sparse_coo_tensor(rows, _joined(repeated), shape, check_invariants=False)


class RowSums:
    """Gives the rows that a sparse gradient touches, and its sum on each.

    A model's tables are mostly looked up by the same codes, so it keeps the last ones' order.
    """

    def __init__(self) -> None:
        self._index: Tensor | None = None

    def __call__(self, gradient: Tensor) -> tuple[Tensor, Tensor]:
        if not gradient.is_cpu:
            gradient = gradient.coalesce()
            return gradient.indices()[0], gradient.values()
        index = gradient._indices()
        if self._index is None or not index.equal(self._index):
            rows, self._picks = _sorted(index)
            is_first = np.ones(len(rows), bool)
            is_first[1:] = rows[1:] != rows[:-1]
            [starts] = is_first.nonzero()
            self._rows, self._starts = torch.from_numpy(rows[starts]), torch.from_numpy(starts)
            self._index = index
        sums = _sum_runs(gradient._values(), self._picks, self._starts)
        return self._rows, sums.view(-1, *gradient.shape[1:])


def put(table: Tensor, rows: Tensor, values: Tensor) -> None:
    """`table[rows] = values`, for distinct rows."""
    if table.stride(0) >= _WIDE and table.is_cpu and table.dtype == torch.float32:
        table.numpy()[rows.numpy()] = values.numpy()
    else:
        table.index_copy_(0, rows, values)


def _joined(parts: list[Tensor]) -> Tensor:
    return torch.cat(parts) if len(parts) > 1 else parts[0].contiguous()


def _sorted(index: Tensor) -> tuple[NDArray[np.int64], Tensor]:
    """A matrix's entries in order, and the column in which each stood. One key holds both."""
    keys = (index.numpy().astype(np.int64, copy=False) << 32 | np.arange(index.shape[1])).ravel()
    keys.sort()
    return keys >> 32, torch.from_numpy(keys & 0xFFFFFFFF)


def _sum_runs(values: Tensor, picks: Tensor, starts: Tensor) -> Tensor:
    """The sum of `values[picks]` from each start to the next."""
    return torch.embedding_bag(values.detach().flatten(1).contiguous(), picks, starts)[0]
