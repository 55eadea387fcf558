"""Adam with a learning rate and a weight decay for each trial."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

_FIRST, _SECOND, _EPSILON = 0.9, 0.999, 1e-8
"""Adam's usual decay rates of its two moments, and its guard against division by 0."""


class StackedAdam(torch.optim.Optimizer):
    """Equals `torch.optim.Adam` with its `weight_decay` (an L2 penalty), trial by trial.

    A sparse gradient updates only the rows that it touches, so that a step's cost does not depend
    on the size of the table. Such a row then pays the decay of all the steps that it sat out.

    A parameter group's `lr` is one number, as torch's schedulers and Lightning's callbacks expect:
    the highest rate among the trials. Each trial's own is that times its entry in `relative`.

    Args:
        decays: For each parameter, a weight decay that broadcasts against it.
        lr: `(trials,)`, or a scalar for parameters without a trial axis.
    """

    def __init__(self, decays: Mapping[Tensor, Tensor], lr: Tensor) -> None:
        super().__init__([{"params": list(decays), **_split(lr)}], {})
        self._start(decays)

    def add_parameters(self, decays: Mapping[Tensor, Tensor], lr: Tensor) -> None:
        """Adds a group with rates of its own."""
        self.add_param_group({"params": list(decays), **_split(lr)})
        self._start(decays)

    def _start(self, decays: Mapping[Tensor, Tensor]) -> None:
        for parameter, decay in decays.items():
            self.state[parameter] = {
                "step": 0,
                "decay": decay.to(parameter),
                "mean": torch.zeros_like(parameter),
                "square": torch.zeros_like(parameter),
            }

    @property
    def rates(self) -> list[float]:
        """Each trial's learning rate in the first group."""
        return _rates(self.param_groups[0]).flatten().tolist()

    def scale_rates(self, factors: Tensor) -> None:
        """Multiplies each trial's learning rates by its factor."""
        for group in self.param_groups:
            group.update(_split(_rates(group) * factors.view_as(group["relative"])))

    def centre(self, parameter: Tensor, values: Tensor) -> None:
        """Makes the parameter decay towards `values`, of its own shape, instead of towards 0."""
        self.state[parameter]["centre"] = values.to(parameter)

    @torch.no_grad()
    def keep(self, trials: Tensor) -> None:
        """Drops all other trials from the parameters and from the optimiser's state."""
        for group in self.param_groups:
            group["relative"] = group["relative"][trials]
        for parameter, state in self.state.items():
            index = trials.to(parameter.device)
            parameter.grad = None
            parameter.data = parameter.data.index_select(-1, index)
            for name in state.keys() & {"decay", "centre", "mean", "square"}:
                state[name] = state[name].index_select(-1, index)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # type: ignore[override]
        loss = closure() if closure else None
        with torch.no_grad():
            for group in self.param_groups:
                lr = _rates(group).to(group["params"][0])
                for parameter in group["params"]:
                    if parameter.grad is not None:
                        state = self.state[parameter]
                        state["step"] += 1
                        update = _update_rows if parameter.grad.is_sparse else _update_all
                        update(parameter, parameter.grad, state, lr)
        return loss


def _split(lr: Tensor) -> dict[str, Any]:
    highest = lr.max().item()
    return {"lr": highest, "relative": lr.double() / highest}


def _rates(group: dict[str, Any]) -> Tensor:
    return group["relative"] * group["lr"]


def _move(
    values: Tensor, gradient: Tensor, mean: Tensor, square: Tensor, step: Tensor | int, lr: Tensor
) -> None:
    """Adam's step, in place. `gradient` serves as scratch space."""
    mean.lerp_(gradient, 1 - _FIRST)
    square.lerp_(gradient.square_(), 1 - _SECOND)
    unbias = (1 - _SECOND**step) ** 0.5
    spread = torch.sqrt(square, out=gradient).add_(_EPSILON * unbias)
    rate = lr * (unbias / (1 - _FIRST**step))
    values.addcmul_(torch.div(mean, spread, out=spread), rate, value=-1)


def _update_all(parameter: Tensor, gradient: Tensor, state: dict[str, Any], lr: Tensor) -> None:
    excess = parameter - state["centre"] if "centre" in state else parameter
    gradient = torch.addcmul(gradient, excess, state["decay"])
    _move(parameter, gradient, state["mean"], state["square"], state["step"], lr)


def _update_rows(parameter: Tensor, gradient: Tensor, state: dict[str, Any], lr: Tensor) -> None:
    """Each row counts its own `visits` as Adam's steps, and remembers the `last` step of one."""
    if "visits" not in state:
        shape = len(parameter), *[1] * (parameter.dim() - 1)
        state["visits"], state["last"] = parameter.new_zeros(shape), parameter.new_zeros(shape)
        state["slot"] = parameter.new_zeros(len(parameter))
    rows, total = _sum_by_row(gradient, state["slot"])
    own = {name: state[name].index_select(0, rows) for name in ("mean", "square", "visits", "last")}
    values, decay = parameter.index_select(0, rows), state["decay"]
    if decay.dim() == parameter.dim():
        decay = decay.index_select(0, rows)
    excess = values - state["centre"].index_select(0, rows) if "centre" in state else values
    total.addcmul_(excess, decay * (state["step"] - own["last"]))
    own["last"].fill_(state["step"])
    _move(values, total, own["mean"], own["square"], own["visits"].add_(1), lr)
    parameter.index_copy_(0, rows, values)
    for name, updated in own.items():
        state[name].index_copy_(0, rows, updated)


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
