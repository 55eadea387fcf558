"""Reading, summing and writing rows of a table, each by the kernel that is fastest at it.

On the CPU, torch's `index_add_` and `index_copy_` go through a wide row number by number, and
its `sort` is over ten times slower than NumPy's. `embedding_bag` and NumPy move whole rows.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def gather(table: Tensor, index: Tensor) -> Tensor:
    """`table[index]`, with each row flattened."""
    # Torch's one-dimensional kernels are several times faster, hence the squeeze.
    return table.flatten(1).squeeze(1).index_select(0, index)


def gather_sums(table: Tensor, index: Tensor) -> Tensor:
    """`table[index].sum(0)` for an index `(fields, rows)`, with each row flattened."""
    if table.numel() == len(table):
        return gather(table, index.flatten()).view(index.shape).sum(0)
    starts = torch.arange(0, index.numel(), index.shape[0], dtype=index.dtype, device=index.device)
    return _sum_runs(table, index.T.flatten(), starts)


def sum_into_table(values: Tensor, index: Tensor, size: int) -> Tensor:
    """A table of `size` flat rows, in which `values[i]` was added to each row in `index[:, i]`."""
    values = values.flatten(1).squeeze(1)
    if values.dim() > 1 and values.is_cpu:
        rows, picks = _sorted(index)
        lengths = np.bincount(rows, minlength=size)
        return _sum_runs(values, picks, torch.from_numpy(lengths.cumsum() - lengths))
    table = values.new_zeros(size, *values.shape[1:])
    return table.index_add_(0, index.flatten(), _repeated(values, index))


def sum_into_sparse(values: Tensor, index: Tensor, size: int) -> Tensor:
    """The same as a sparse tensor, whose rows keep their shape."""
    shape, rows = (size, *values.shape[1:]), index.reshape(1, -1).long()
    return torch.sparse_coo_tensor(rows, _repeated(values, index), shape, check_invariants=False)


def distinct_rows(gradient: Tensor) -> tuple[Tensor, Tensor]:
    """The rows that a sparse gradient touches, and its sum on each."""
    if not gradient.is_cpu:
        gradient = gradient.coalesce()
        return gradient.indices()[0], gradient.values()
    rows, picks = _sorted(gradient._indices())
    is_first = np.ones(len(rows), bool)
    is_first[1:] = rows[1:] != rows[:-1]
    [starts] = is_first.nonzero()
    sums = _sum_runs(gradient._values(), picks, torch.from_numpy(starts))
    return torch.from_numpy(rows[starts]), sums.view(-1, *gradient.shape[1:])


def put(table: Tensor, rows: Tensor, values: Tensor) -> None:
    """`table[rows] = values`, for distinct rows."""
    if table.is_cpu and table.dtype == torch.float32:
        table.numpy()[rows.numpy()] = values.numpy()
    else:
        table.index_copy_(0, rows, values)


def _repeated(values: Tensor, index: Tensor) -> Tensor:
    return torch.cat([values] * index.shape[0]) if index.shape[0] > 1 else values.contiguous()


def _sorted(index: Tensor) -> tuple[NDArray[np.int64], Tensor]:
    """A matrix's entries in order, and the column in which each stood. One key holds both."""
    keys = (index.numpy().astype(np.int64, copy=False) << 32 | np.arange(index.shape[1])).ravel()
    keys.sort()
    return keys >> 32, torch.from_numpy(keys & 0xFFFFFFFF)


def _sum_runs(values: Tensor, picks: Tensor, starts: Tensor) -> Tensor:
    """The sum of `values[picks]` from each start to the next."""
    return torch.embedding_bag(values.detach().flatten(1).contiguous(), picks, starts)[0]
