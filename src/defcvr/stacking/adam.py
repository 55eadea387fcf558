"""Adam with a learning rate and a weight decay for each trial."""

from collections.abc import Callable, Iterable, Mapping
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from defcvr.stacking.rows import RowSums, put

_FIRST, _SECOND, _EPSILON = 0.9, 0.999, 1e-8
"""Adam's usual decay rates of its two moments, and its guard against division by 0."""
_STEPS = np.arange(1, 20_000)
_UNBIAS = (np.sqrt(1 - _SECOND**_STEPS) / (1 - _FIRST**_STEPS)).astype(np.float32)
"""Adam's factor on each step, for its moments' start at 0. By the last it has rounded to 1."""
_BLOCK_FLOATS = 32_768
"""For each thread. The six arrays of an update then fit in a second-level cache of 1 MB."""


class StackedAdam(torch.optim.Optimizer):
    """Equals `torch.optim.Adam` with its `weight_decay` (an L2 penalty), trial by trial.

    A sparse gradient updates only the rows that it touches, so that a step's cost does not depend
    on the size of the table. Such a row then pays the decay of all the steps that it sat out.
    As in `torch.optim.SparseAdam`, its epsilon is added before the moments are unbiased.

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
                "mean": parameter.new_zeros(parameter.shape),
                "square": parameter.new_zeros(parameter.shape),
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
        self._update()
        return loss

    def step_and_clear(self) -> None:
        """`step` and `zero_grad`, without the hooks that torch wraps around them."""
        self._update()
        for parameter in self.state:
            parameter.grad = None

    @torch.no_grad()
    def _update(self) -> None:
        row_sums = RowSums()
        for group in self.param_groups:
            lr = _rates(group).to(group["params"][0])
            for parameter in group["params"]:
                if (gradient := parameter.grad) is not None:
                    state = self.state[parameter]
                    state["step"] += 1
                    if gradient.is_sparse:
                        _update_rows(parameter, *row_sums(gradient), state, lr)
                    else:
                        _update_all(parameter, gradient, state, lr)


def _split(lr: Tensor) -> dict[str, Any]:
    highest = lr.max().item()
    return {"lr": highest, "relative": lr.double() / highest}


def _rates(group: dict[str, Any]) -> Tensor:
    return group["relative"] * group["lr"]


@cache
def _many_steps(device: torch.device) -> Tensor:
    """A count of steps at which the kernel's own unbiasing of the moments does nothing."""
    return torch.tensor(1e9, dtype=torch.float32, device=device)


def _direction(gradient: Tensor, mean: Tensor, square: Tensor, epsilon: float) -> Tensor:
    """Updates the moments in place, and returns `-mean / (sqrt(square) + epsilon)`.

    The kernel is that of `torch.optim.Adam(fused=True)`, and makes one pass over memory in place
    of six. It has one rate for all, so it is asked for a step of rate 1 from 0.
    """
    direction = torch.zeros_like(mean)
    torch._fused_adam_(
        [direction],
        [gradient.contiguous()],  # As the moments are: the kernel reads in the order of memory.
        [mean],
        [square],
        [],
        [_many_steps(mean.device)],
        lr=1.0,
        beta1=_FIRST,
        beta2=_SECOND,
        weight_decay=0.0,
        eps=epsilon,
        amsgrad=False,
        maximize=False,
    )
    return direction


def _update_all(parameter: Tensor, gradient: Tensor, state: dict[str, Any], lr: Tensor) -> None:
    unbias = (1 - _SECOND ** state["step"]) ** 0.5
    scale = unbias / (1 - _FIRST ** state["step"])
    whole = parameter, gradient, state["decay"], state.get("centre"), state["mean"], state["square"]
    for values, slope, decay, centre, mean, square in _blocks(whole):
        slope = torch.addcmul(slope, values if centre is None else values - centre, decay)
        values.addcmul_(_direction(slope, mean, square, _EPSILON * unbias), lr, value=scale)


def _blocks(tensors: tuple[Any, ...]) -> Iterable[tuple[Any, ...]]:
    """A parameter and what belongs to it, in runs of rows that stay in the processor's cache."""
    parameter = tensors[0]
    count = parameter.numel() // (_BLOCK_FLOATS * torch.get_num_threads())
    if count < 2 or not parameter.is_cpu:
        return [tensors]
    count = min(count, len(parameter))
    parts = (
        [None] * count if each is None else each.expand_as(parameter).tensor_split(count)
        for each in tensors
    )
    return zip(*parts, strict=True)


def _update_rows(
    parameter: Tensor, rows: Tensor, slope: Tensor, state: dict[str, Any], lr: Tensor
) -> None:
    missed, unbias = _visit(parameter, rows, state)
    wholes = parameter, state["mean"], state["square"]
    values, mean, square = parts = [whole.index_select(0, rows) for whole in wholes]
    if (decay := state["decay"]).dim() == parameter.dim():
        decay = decay.index_select(0, rows)
    excess = values - state["centre"].index_select(0, rows) if "centre" in state else values
    slope.addcmul_(excess, decay * missed)
    values.addcmul_(_direction(slope, mean, square, _EPSILON), unbias * lr)
    for whole, part in zip(wholes, parts, strict=True):
        put(whole, rows, part)


def _visit(parameter: Tensor, rows: Tensor, state: dict[str, Any]) -> list[Tensor]:
    """For each row, the steps since its `last` one, and its entry of `_UNBIAS`.

    A row counts its own `visits` as Adam's steps. For so few numbers, NumPy is the faster.
    """
    shape, index = [1] * (parameter.dim() - 1), rows.cpu().numpy()
    for name in ("visits", "last"):
        state[name] = state[name].cpu() if name in state else torch.zeros(len(parameter), *shape)
    visits, last = state["visits"].view(-1).numpy(), state["last"].view(-1).numpy()
    missed, steps = state["step"] - last[index], visits[index] + 1
    visits[index], last[index] = steps, state["step"]
    unbias = _UNBIAS.take(steps.astype(np.intp) - 1, mode="clip")
    return [torch.from_numpy(each.reshape(-1, *shape)).to(parameter) for each in (missed, unbias)]
