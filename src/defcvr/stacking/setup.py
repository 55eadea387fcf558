"""What a part of a method is given when it is built."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from typing import Any

import torch
from torch import Tensor, nn

from defcvr.config.spec import ComponentSpec
from defcvr.config.trial import Trial
from defcvr.data.curve import DelayCurve
from defcvr.data.encoder import Encoder


class Setup:
    """Describes the fields and the delays, and makes parameters with a trial axis.

    Attributes:
        backbone: The CVR model's kind, for parts that need a second model like it.
        shapes_only: Whether large parameters get no memory, to size a model before building it.
        decays: The weight decay per trial of each parameter that was made here.
        stock_decays: The same for parameters without a trial axis, once they are adopted.
    """

    def __init__(
        self,
        encoder: Encoder,
        curve: DelayCurve,
        trials: Sequence[Trial],
        backbone: ComponentSpec,
        shapes_only: bool = False,
    ) -> None:
        self.encoder, self.curve, self.trials = encoder, curve, trials
        self.backbone, self.shapes_only = backbone, shapes_only
        self.decays: dict[Tensor, Tensor] = {}
        self.stock_decays: dict[Tensor, Tensor] = {}
        self._setting = "weight_decay"
        # A generator per seed, so that a trial's weights do not depend on its neighbours.
        self._generators = {t.seed: torch.Generator().manual_seed(t.seed) for t in trials}

    def __getstate__(self) -> dict[str, Any]:
        """Generators cannot be sent to a spawned process, and are done with once all is built."""
        return vars(self) | {"_generators": {}}

    def penalised_by(self, setting: str) -> "Setup":
        """This setup, for a model whose weight decay is another of the `Trial` settings."""
        other = copy(self)
        other._setting, other._generators = setting, self._generators
        return other

    def per_trial(self, setting: str) -> Tensor:
        return torch.tensor([getattr(trial, setting) or 0.0 for trial in self.trials])

    def parameter(
        self, *shape: int, std: float = 0.0, penalty: float = 1.0, factor: bool = False
    ) -> nn.Parameter:
        """A parameter of shape `(*shape, trials)`, drawn from a normal distribution around 0.

        Its weight decay is the trial's times `penalty`, and times `factor_penalty` if `factor`.
        """
        if self.shapes_only and math.prod(shape) > 10_000:
            values = torch.empty(*shape, len(self.trials), device="meta")
        elif std:
            drawn = {s: torch.randn(shape, generator=g) for s, g in self._generators.items()}
            values = torch.stack([drawn[trial.seed] for trial in self.trials], -1).mul_(std)
        else:
            values = torch.zeros(*shape, len(self.trials))
        parameter = nn.Parameter(values)
        scale = penalty * self.per_trial("factor_penalty") if factor else penalty
        self.decays[parameter] = self.per_trial(self._setting) * scale
        return parameter

    def adopt(self, module: nn.Module) -> None:
        """Gives a weight decay to the module's parameters from stock layers.

        As is customary, biases and the scales of normalisation layers get none.
        """
        for parameter in module.parameters():
            if parameter not in self.decays:
                decay = self.per_trial(self._setting)[0] * (parameter.dim() > 1)
                self.stock_decays.setdefault(parameter, decay)

    def is_stackable(self, module: nn.Module) -> bool:
        """Whether the module can hold many trials, each as it would be alone.

        Stock layers have no trial axis, running statistics would mix the trials, and dropout
        would draw other masks for another number of them.
        """
        own_state = all(
            value in self.decays for value in module.state_dict(keep_vars=True).values()
        )
        return own_state and not any("Dropout" in type(m).__name__ for m in module.modules())


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seeds what stock layers draw on the CPU, and then puts the caller's generator back."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield
