"""Trained torch modules in a predictor: a backbone as a member, and a model of the delay."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from defcvr.backbones import Backbone
from defcvr.config.spec import ComponentSpec
from defcvr.config.trial import Trial
from defcvr.data.curve import DelayCurve
from defcvr.data.encoder import Encoder
from defcvr.data.table import Codes, Floats
from defcvr.delays import Delay
from defcvr.serving.conversion import BIASES, biases_of
from defcvr.serving.members import Additive, Arrays, DelayModel, Member, Stored, as_trained
from defcvr.serving.names import from_stored_name, to_stored_name
from defcvr.stacking import Setup, rows_at_once, seeded
from defcvr.stacking.batch import as_tensor


def state_of(module: nn.Module) -> dict[str, Tensor]:
    """The module's own parameters and running statistics, each under its first name only."""
    names: dict[Tensor, str] = {}
    for name, value in module.state_dict(keep_vars=True).items():
        if isinstance(value, Tensor):
            names.setdefault(value, name)
    return {name: value for value, name in names.items()}


@dataclass(frozen=True)
class Network(Stored):
    """The weights of a module, and what it takes to build the module again.

    Attributes:
        encoder, curve: As in training.
        backbone: The CVR model's kind. A delay model may hold a second model like it.
        copies: The length of the trial axis. The copies' outputs are averaged.
        seed: Draws again whatever the module drew at random and does not store.
        has_buffers: False for a model of format 1, which stored parameters only.
        is_stackable: Whether every weight is known to have a trial axis.
    """

    encoder: Encoder
    curve: DelayCurve
    backbone: ComponentSpec
    weights: Arrays
    copies: int = 1
    seed: int = 0
    has_buffers: bool = True
    is_stackable: bool = False

    @classmethod
    def stacked(cls, networks: Sequence[Self]) -> list[Self]:
        """Networks of one build as one that gives their mean, if they have a trial axis."""
        first = networks[0]
        if not first.is_stackable:
            return list(networks)
        weights = {n: np.concatenate([e.weights[n] for e in networks], -1) for n in first.weights}
        return [replace(first, weights=weights, copies=sum(each.copies for each in networks))]

    @property
    def sizes(self) -> tuple[int, ...]:
        return self.encoder.sizes

    @property
    def columns(self) -> Mapping[int, int]:
        return dict(enumerate(self.sizes))

    @abstractmethod
    def _build(self, setup: Setup) -> nn.Module: ...

    @cached_property
    def module(self) -> Any:
        trials = [Trial(seed=self.seed)] * self.copies
        with seeded(self.seed):
            module = self._build(Setup(self.encoder, self.curve, trials, self.backbone))
        state = state_of(module) if self.has_buffers else dict(module.named_parameters())
        if differing := state.keys() ^ self.weights.keys():
            raise ValueError(f"'{min(differing)}' is in only one of the class and its weights")
        for name, tensor in state.items():
            stored = torch.from_numpy(np.require(self.weights[name], requirements=["C", "W"]))
            if stored.shape != tensor.shape:
                raise ValueError(f"'{name}' has the shape {[*stored.shape]}, not {[*tensor.shape]}")
            # A buffer, such as an attention mask, may be infinite.
            if isinstance(tensor, nn.Parameter) and not stored.isfinite().all():
                raise ValueError(f"'{name}' is not finite")
            tensor.data = stored.to(tensor.dtype)
        return module.eval().requires_grad_(False)

    def _mean_of_copies(
        self, function: Callable[..., Tensor], codes: Codes, *columns: Floats
    ) -> Floats:
        result, size = np.empty(len(codes)), rows_at_once(self.module)
        fields = codes[:, : len(self.sizes)]
        with torch.no_grad():
            for start in range(0, len(codes), size):
                part = slice(start, start + size)
                extra = (torch.tensor(c[part], dtype=torch.float32)[:, None] for c in columns)
                result[part] = function(as_tensor(fields[part]), *extra).mean(1).numpy()
        return result

    def dump(self) -> tuple[dict[str, Any], Arrays]:
        description = {
            "backbone": to_stored_name(self.backbone),
            "sizes": self.sizes,
            "pairs": self.encoder.pairs,
            "cross_bits": self.encoder.cross_bits,
            "hash_keys": self.encoder.hash_keys,
            "copies": self.copies,
            "seed": self.seed,
            "has_buffers": self.has_buffers,
        }
        return description, self.weights

    @classmethod
    def restore(
        cls,
        stored: Mapping[str, Any],
        arrays: Arrays,
        encoder: Encoder,
        curve: DelayCurve,
        **own: Any,
    ) -> Self:
        encoder = replace(
            as_trained(encoder, stored["sizes"]),
            pairs=tuple((first, second) for first, second in stored["pairs"]),
            cross_bits=stored["cross_bits"],
            stored_hash_keys=tuple(stored["hash_keys"]),
        )
        if len(encoder.hash_keys) != len(encoder.sizes):
            raise ValueError("each field needs one hash key")
        backbone = from_stored_name("backbone", stored["backbone"])
        settings = {name: stored[name] for name in ("copies", "seed", "has_buffers")}
        network = cls(encoder, curve, backbone, arrays, **settings, **own)
        network.module  # noqa: B018 - building it proves that the weights fit the description.
        return network


@dataclass(frozen=True, kw_only=True)
class BackboneNetwork(Network, Member):
    """`scale` times a backbone's logit.

    Attributes:
        biases: False if the backbone's intercept and biases have become a member of their own.
    """

    kind = "backbone"
    scale: float = 1.0
    biases: bool = True

    def _build(self, setup: Setup) -> nn.Module:
        backbone = self.backbone.build(Backbone, setup)
        if not self.biases:
            backbone.linear = None
        return backbone

    def logit(self, codes: Codes) -> Floats:
        return self.scale * self._mean_of_copies(self.module, codes)

    def scaled(self, factor: float) -> Self:
        return replace(self, scale=factor * self.scale)

    def split(self) -> "tuple[Additive] | tuple[Additive, BackboneNetwork]":
        """The same logit as the biases and any rest, for a backbone that adds the two."""
        additive = biases_of(*self.dump())
        rest = {name: values for name, values in self.weights.items() if name not in BIASES}
        return (additive, replace(self, weights=rest, biases=False)) if rest else (additive,)

    def dump(self) -> tuple[dict[str, Any], Arrays]:
        description, arrays = super().dump()
        return description | {"scale": self.scale, "biases": self.biases}, arrays

    @classmethod
    def restore(cls, stored: Mapping[str, Any], *context: Any) -> Self:  # type: ignore[override]
        return super().restore(
            stored, *context, scale=float(stored["scale"]), biases=stored["biases"]
        )


@dataclass(frozen=True, kw_only=True)
class DelayNetwork(Network, DelayModel):
    """A distribution of the delay that depends on a click's fields."""

    kind = "censored"
    delay: ComponentSpec

    def _build(self, setup: Setup) -> nn.Module:
        return self.delay.build(Delay, setup)

    def arrived(self, codes: Codes, elapsed: Floats) -> Floats:
        return self._mean_of_copies(self.module.arrived, codes, elapsed)

    def dump(self) -> tuple[dict[str, Any], Arrays]:
        description, arrays = super().dump()
        return description | {"delay": to_stored_name(self.delay)}, arrays

    @classmethod
    def restore(cls, stored: Mapping[str, Any], *context: Any) -> Self:  # type: ignore[override]
        return super().restore(stored, *context, delay=from_stored_name("delay", stored["delay"]))
