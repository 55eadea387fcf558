"""A learner's state as arrays, and back into a module whose vocabularies have grown since."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from defcvr.data.encoder import UNSEEN
from defcvr.errors import DefcvrError
from defcvr.serving.members import Arrays
from defcvr.serving.networks import state_of


def dump_state(module: nn.Module, optimiser: Optimizer) -> Arrays:
    """Copies of each weight, and of what the optimiser knows of it, as `NAME:mean`."""
    arrays = {}
    for name, tensor in _learned(module).items():
        arrays[name] = tensor.detach().numpy().copy()
        state = optimiser.state.get(tensor, {})
        for key in state.keys() - {"decay"}:  # That is a setting.
            arrays[f"{name}:{key}"] = torch.as_tensor(state[key]).numpy().copy()
    return arrays


def load_state(
    module: nn.Module, optimiser: Optimizer, arrays: Arrays, old: Sequence[int], new: Sequence[int]
) -> None:
    """The inverse of `dump_state`, from fields of the `old` sizes to fields of the `new` ones.

    A new code starts as a copy of its field's code for unseen values, optimiser's state and all.
    Until a row with it enters it stays that copy, so it makes no difference when it is added.
    """
    for name, tensor in _learned(module).items():
        stored = {k.partition(":")[2]: a for k, a in arrays.items() if k.partition(":")[0] == name}
        if "" not in stored:
            raise DefcvrError(
                f"The stored stream has no weight '{name}'. If you changed its method or its "
                "backbone, start a new stream. Otherwise restore the model from a copy."
            )
        for axis, (before, now) in enumerate(zip(stored[""].shape, tensor.shape, strict=True)):
            if before != now:
                index = _origins(name, before, now, old, new)
                stored = {k: a.take(index, axis) if a.ndim else a for k, a in stored.items()}
        tensor.data = torch.tensor(stored.pop(""))
        for key, values in stored.items():
            optimiser.state[tensor][key] = torch.tensor(values) if values.ndim else values.item()


def _learned(module: nn.Module) -> dict[str, Tensor]:
    """Whole numbers, such as the offsets of fields in one table, follow from the sizes."""
    return {name: each for name, each in state_of(module).items() if each.is_floating_point()}


def _origins(
    name: str, before: int, now: int, old: Sequence[int], new: Sequence[int]
) -> np.ndarray:
    """For each row of a grown table, of one field or of all in turn, its row in the old one."""
    if (before, now) in zip(old, new, strict=True):
        old, new = [before], [now]
    if (before, now) != (sum(old), sum(new)):
        raise DefcvrError(
            f"The backbone's '{name}' cannot grow with the vocabularies. In a stream, a table has "
            "one row for each code, either of one field or of all fields one after another."
        )
    starts = np.cumsum([0, *old[:-1]])
    return np.concatenate(
        [
            start + np.append(np.arange(size), np.full(grown - size, UNSEEN))
            for start, size, grown in zip(starts, old, new, strict=True)
        ]
    )
