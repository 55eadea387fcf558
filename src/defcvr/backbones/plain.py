"""Any `nn.Module` as a backbone."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from defcvr.backbones.base import Backbone, starting_logit
from defcvr.config.spec import ComponentSpec
from defcvr.errors import DefcvrError
from defcvr.stacking import Setup

_PROBE_ROWS = 3


class PlainBackbone(Backbone):
    """Adds an intercept to a module that maps codes `(rows, fields)` to logits `(rows,)`.

    The module has no trial axis, so it trains one trial at a time.

    Args:
        module: The module's config. It is built with these settings and `sizes`.
        biases: Whether to add a bias for each code too, as `auto` needs.
    """

    lr = 0.003  # The high end of Adam's usual rates for deep networks, as our batches are large.

    def __init__(self, setup: Setup, *, module: dict[str, Any], biases: bool = False) -> None:
        super().__init__(setup, biases=biases)
        spec, sizes = ComponentSpec.of("backbone", module), setup.encoder.sizes
        self.intercept = None if biases else setup.parameter(penalty=0)
        self.module = spec.build_stock(nn.Module, sizes=list(sizes))
        if not all(isinstance(value, Tensor) for value in self.module.state_dict().values()):
            raise DefcvrError(
                f"Only tensors are stored, so '{spec.target}' can have no extra state."
            )
        self.floats_per_row = _probe(self.module, spec.target, sizes)
        setup.adopt(self.module)

    def forward(self, codes: Tensor) -> Tensor:
        logit = self.module(codes.contiguous()).reshape(-1, 1)
        return logit + (self.additive(codes) if self.intercept is None else self.intercept)

    def start_at(self, rate: float) -> Backbone:
        if self.intercept is not None:
            self.intercept.data.fill_(starting_logit(rate))
        return super().start_at(rate)

    def warm_up_epochs(self, rows: int) -> int:
        return 0


def _probe(module: nn.Module, name: str, sizes: Sequence[int]) -> int:
    """Checks the module's output on each field's last code. Returns the floats it makes per row."""
    made: list[int] = []

    def count(layer: nn.Module, inputs: object, output: object) -> None:
        made.append(output.numel() if isinstance(output, Tensor) else 0)

    hooks = [layer.register_forward_hook(count) for layer in module.modules()]
    contract = "A backbone maps codes (rows, fields), each below its size, to logits (rows,)."
    try:
        with torch.no_grad():
            logit = module.eval()(torch.tensor(sizes).repeat(_PROBE_ROWS, 1) - 1)
    except (RuntimeError, IndexError, TypeError, ValueError) as error:
        raise DefcvrError(f"The backbone '{name}' fails on codes: {error}. {contract}") from error
    module.train()
    for hook in hooks:
        hook.remove()
    found = tuple(logit.shape) if isinstance(logit, Tensor) else type(logit).__name__
    if found not in ((_PROBE_ROWS,), (_PROBE_ROWS, 1)):
        raise DefcvrError(f"The backbone '{name}' gives {found} for {_PROBE_ROWS} rows. {contract}")
    return sum(made) // _PROBE_ROWS


def as_backbone(spec: ComponentSpec, biases: bool = False) -> ComponentSpec:
    """The spec itself if it names a `Backbone`; else that of a `PlainBackbone` around it."""
    if issubclass(spec.resolve(nn.Module), Backbone):
        return spec
    settings = {"module": spec.config(), "biases": biases}
    return ComponentSpec("backbone", "defcvr.backbones.PlainBackbone", settings)
