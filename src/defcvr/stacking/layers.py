"""Layers with a trial axis."""

import math
from collections.abc import Sequence
from itertools import accumulate
from itertools import pairwise as consecutive
from typing import Any

import torch
from torch import Tensor, nn

from defcvr.data.encoder import FIRST
from defcvr.stacking.rows import gather_sums, sum_into_sparse, sum_into_table
from defcvr.stacking.setup import Setup


class Embedding(nn.Module):
    """One table for all fields: codes `(rows, fields)` to `(fields, rows, *shape, trials)`.

    Args:
        sizes: The fields' sizes, if the codes are not those of `setup.encoder`.
        per_row: If given, this many columns of codes share the one field in `sizes`. Otherwise
            each column is a field, and any further columns (side features) are passed over.

    Attributes:
        lookups: If a training loop sets this to a list, autograd stops at the rows that were looked
            up, and the loop calls `collect_gradient`. That takes a tenth off a small sparse step.
    """

    offsets: Tensor

    def __init__(
        self,
        setup: Setup,
        *shape: int,
        std: float = 0.0,
        penalty: float = 1.0,
        factor: bool = False,
        sizes: Sequence[int] | None = None,
        per_row: int | None = None,
    ) -> None:
        super().__init__()
        self.sizes = tuple(sizes or setup.encoder.sizes)
        self.per_row, self.shared = per_row or len(self.sizes), per_row is not None
        *starts, total = accumulate(self.sizes, initial=0)
        self.weight = setup.parameter(total, *shape, std=std, penalty=penalty, factor=factor)
        self.register_buffer("offsets", torch.tensor(starts)[:, None], persistent=False)
        self.sparse = False
        self.lookups: list[tuple[Tensor, Tensor]] | None = None
        for start in starts:  # A code that training never meets must stay neutral.
            self.weight.data[start : start + FIRST] = 0

    def expect_batches_of(self, rows: float) -> None:
        """Turns to sparse gradients if the table is much larger than what a batch looks up.

        They cost about eight times more per row touched, but nothing for the other rows.
        """
        self.sparse = len(self.weight) > 8 * rows * self.per_row

    def forward(self, codes: Tensor) -> Tensor:
        index = self._index(codes)
        rows = self._look_up(index.reshape(1, -1))
        return rows.reshape(*index.shape, *rows.shape[1:])

    def total(self, codes: Tensor) -> Tensor:
        """`self(codes).sum(0)`, without holding each field's part."""
        return self._look_up(self._index(codes)) if torch.is_grad_enabled() else self(codes).sum(0)

    def collect_gradient(self) -> None:
        """After `backward`, adds the gradients of the `lookups` to the weight's sparse one."""
        assert self.lookups is not None
        weight = self.weight
        parts = [(index, found.grad) for index, found in self.lookups if found.grad is not None]
        self.lookups.clear()
        if parts:
            gradient = sum_into_sparse(parts, weight.shape)
            weight.grad = gradient if weight.grad is None else weight.grad + gradient

    def _index(self, codes: Tensor) -> Tensor:
        return codes.T if self.shared else codes.T[: len(self.sizes)] + self.offsets

    def _look_up(self, index: Tensor) -> Tensor:
        weight = self.weight
        if not (torch.is_grad_enabled() and weight.requires_grad):
            return gather_sums(weight, index)
        if self.lookups is None:
            return _Lookup.apply(weight, index, self.sparse)
        found = gather_sums(weight.detach(), index).detach().requires_grad_()
        self.lookups.append((index, found))
        return found.clone()  # Which the caller may change in place.


class _Lookup(torch.autograd.Function):
    """`weight[index].sum(0)`, with a sparse gradient if asked."""

    @staticmethod
    def forward(context: Any, weight: Tensor, index: Tensor, sparse: bool) -> Tensor:
        context.index, context.shape, context.sparse = index, weight.shape, sparse
        return gather_sums(weight, index).detach()  # A view could not be changed in place.

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        if context.sparse:
            return sum_into_sparse([(context.index, gradient)], context.shape), None, None
        return sum_into_table(context.index, gradient, context.shape), None, None


class Linear(nn.Module):
    """An unpenalised intercept plus a weight for each code: `(rows, *shape, trials)`.

    Args:
        pairs: Pairs of fields whose every combination of codes gets a weight too.
    """

    def __init__(self, setup: Setup, *shape: int, pairs: Sequence[tuple[int, int]] = ()) -> None:
        super().__init__()
        self.sizes, self.pairs = setup.encoder.sizes, pairs
        combined = (self.sizes[first] * self.sizes[second] for first, second in pairs)
        self.intercept = setup.parameter(*shape, penalty=0)
        self.effects = Embedding(setup, *shape, sizes=[*self.sizes, *combined])

    def with_pairs(self, codes: Tensor) -> Tensor:
        """The codes that `effects` looks up."""
        if not self.pairs:
            return codes
        by_field = codes.T[: len(self.sizes)]
        combined = [by_field[a] * self.sizes[b] + by_field[b] for a, b in self.pairs]
        return torch.cat([by_field, torch.stack(combined)]).T

    def forward(self, codes: Tensor) -> Tensor:
        return self.effects.total(self.with_pairs(codes)) + self.intercept


class Dense(nn.Module):
    """An affine map from `(trials, rows, inputs)` to `(trials, rows, outputs)`."""

    def __init__(self, setup: Setup, inputs: int, outputs: int, gain: float = 1.0) -> None:
        super().__init__()
        self.weight = setup.parameter(inputs, outputs, std=math.sqrt(gain / inputs))
        self.bias = setup.parameter(outputs, penalty=0)

    def forward(self, values: Tensor) -> Tensor:
        weight = self.weight.permute(2, 0, 1).contiguous()
        return torch.baddbmm(self.bias.T[:, None], values, weight)


class Tower(nn.Sequential):
    """ReLU layers of the `hidden` widths, from `(trials, rows, inputs)` to `(rows, trials)`."""

    def __init__(self, setup: Setup, inputs: int, hidden: Sequence[int]) -> None:
        widths = [inputs, *hidden]
        super().__init__()
        for before, after in consecutive(widths):
            self.extend([Dense(setup, before, after, gain=2.0), nn.ReLU(inplace=True)])
        self.append(Dense(setup, widths[-1], 1))

    def forward(self, values: Tensor) -> Tensor:
        return super().forward(values).squeeze(2).T


def pairwise(factors: Tensor) -> Tensor:
    """The sum of `factors[i] * factors[j]` over pairs of fields `i < j`, elementwise."""
    if len(factors) == 2:
        first, second = factors.unbind()
        return first * second
    return (factors.sum(0).square() - factors.square().sum(0)) / 2


def floats_per_row(model: nn.Module) -> int:
    """Roughly how many numbers a forward pass holds for each row, over all trials."""
    total = 1
    for layer in model.modules():
        if isinstance(layer, Embedding):
            # An int64 index for each lookup, and the arithmetic that led to it.
            total += layer.per_row * (layer.weight[0].numel() + 4)
        elif isinstance(layer, Dense):
            total += layer.bias.numel()
        else:
            total += getattr(layer, "floats_per_row", 0)
    return total


def rows_at_once(model: nn.Module) -> int:
    """How many rows to score in one call: enough to be fast, and few enough to stay in cache."""
    return min(max(4_000_000 // floats_per_row(model), 256), 65_536)
