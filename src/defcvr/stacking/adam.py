"""Adam with a learning rate and a weight decay for each trial."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

_FIRST, _SECOND, _EPSILON = 0.9, 0.999, 1e-8


class StackedAdam(torch.optim.Optimizer):
    """Equals `torch.optim.Adam` with its `weight_decay` (an L2 penalty), trial by trial.

    A sparse gradient updates only the rows that it touches, so that a step's cost does not depend
    on the size of the table. Such a row then pays the decay of all the steps that it sat out.

    Args:
        decays: For each parameter, a weight decay that broadcasts against it.
        lr: `(trials,)`.
    """

    def __init__(self, decays: Mapping[Tensor, Tensor], lr: Tensor) -> None:
        super().__init__(list(decays), {"rates": lr.to(next(iter(decays)).device)})
        for parameter, decay in decays.items():
            self.state[parameter] = {
                "step": 0,
                "decay": decay.to(parameter.device),
                "mean": torch.zeros_like(parameter),
                "square": torch.zeros_like(parameter),
            }

    @property
    def lr(self) -> Tensor:
        return self.param_groups[0]["rates"]

    def centre(self, parameter: Tensor, values: Tensor) -> None:
        """Makes the parameter decay towards `values`, of its own shape, instead of towards 0."""
        self.state[parameter]["centre"] = values.to(parameter.device)

    @torch.no_grad()
    def keep(self, trials: Tensor) -> None:
        """Drops all other trials from the parameters and from the optimiser's state."""
        self.param_groups[0]["rates"] = self.lr[trials]
        for parameter, state in self.state.items():
            parameter.grad = None
            parameter.data = parameter.data.index_select(-1, trials)
            for name in state.keys() & {"decay", "centre", "mean", "square"}:
                state[name] = state[name].index_select(-1, trials)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # type: ignore[override]
        loss = closure() if closure else None
        with torch.no_grad():
            for parameter, state in self.state.items():
                if (gradient := parameter.grad) is None:
                    continue
                state["step"] += 1
                if gradient.is_sparse:
                    self._step_rows(parameter, gradient, state)
                else:
                    excess = parameter - state["centre"] if "centre" in state else parameter
                    gradient = torch.addcmul(gradient, excess, state["decay"])
                    self._move(parameter, gradient, state["mean"], state["square"], state["step"])
        return loss

    def _move(
        self, values: Tensor, gradient: Tensor, mean: Tensor, square: Tensor, step: Tensor | int
    ) -> None:
        mean.lerp_(gradient, 1 - _FIRST)
        square.lerp_(gradient.square_(), 1 - _SECOND)
        unbias = (1 - _SECOND**step) ** 0.5
        spread = torch.sqrt(square, out=gradient).add_(_EPSILON * unbias)
        rate = self.lr * (unbias / (1 - _FIRST**step))
        values.addcmul_(torch.div(mean, spread, out=spread), rate, value=-1)

    def _step_rows(self, parameter: Tensor, gradient: Tensor, state: dict[str, Any]) -> None:
        if "visits" not in state:
            shape = len(parameter), *[1] * (parameter.dim() - 1)
            state["visits"], state["last"] = parameter.new_zeros(shape), parameter.new_zeros(shape)
            state["slot"] = parameter.new_zeros(len(parameter))
        rows, total = _sum_by_row(gradient, state["slot"])
        names = "mean", "square", "visits", "last"
        mean, square, visits, last = (state[name].index_select(0, rows) for name in names)
        values, decay = parameter.index_select(0, rows), state["decay"]
        if decay.dim() == parameter.dim():
            decay = decay.index_select(0, rows)
        excess = values - state["centre"].index_select(0, rows) if "centre" in state else values
        total.addcmul_(excess, decay * (state["step"] - last))
        self._move(values, total, mean, square, visits.add_(1))
        parameter.index_copy_(0, rows, values)
        for name, part in zip(
            names, (mean, square, visits, last.fill_(state["step"])), strict=True
        ):
            state[name].index_copy_(0, rows, part)


def _sum_by_row(gradient: Tensor, slot: Tensor) -> tuple[Tensor, Tensor]:
    """The distinct rows of a sparse gradient and their sums, without the sort of `coalesce`.

    `slot` is scratch space of four bytes per row of the table.
    """
    index, values = gradient._indices()[0], gradient._values()
    slot = slot.view(torch.int32)
    position = torch.arange(len(index), dtype=torch.int32, device=index.device)
    # Of the positions that name a row, one is written last, and so stands for that row.
    rows = index[slot.scatter_(0, index, position).index_select(0, index) == position]
    place = slot.scatter_(0, rows, position[: len(rows)]).index_select(0, index)
    total = values.new_zeros(len(rows), *values.shape[1:])
    return rows, total.index_add_(0, place.long(), values)
