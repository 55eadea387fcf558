"""A trained model, and its folder on disk. Nothing here imports Lightning."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.numpy import load, save
from torch import Tensor, nn

from defcvr.backbones import Backbone
from defcvr.cohorts.clicks import RowModel
from defcvr.cohorts.level import Level, Track
from defcvr.cohorts.pending import still_converts
from defcvr.config.spec import ComponentSpec
from defcvr.config.trial import Trial
from defcvr.data.curve import DelayCurve
from defcvr.data.encoder import Encoder
from defcvr.data.table import Codes, Floats
from defcvr.delays import Delay
from defcvr.errors import DefcvrError
from defcvr.stacking import Setup, rows_at_once
from defcvr.stacking.batch import as_tensor
from defcvr.system.files import atomic

FORMAT = 2
_DESCRIPTION, _WEIGHTS = "model.json", "weights.safetensors"


def _holds_at_most_a_model(folder: Path) -> bool:
    """Other libraries use the same file names, so the description must be one of ours."""
    names = {file.name for file in folder.iterdir()}
    if _DESCRIPTION not in names or names - {_DESCRIPTION, _WEIGHTS}:
        return not names
    return (
        re.match(rb'\{"format": \d+, "about": ', (folder / _DESCRIPTION).read_bytes()) is not None
    )


def _from_format_1(stored: dict[str, Any]) -> dict[str, Any]:
    """Format 1 had no level. A drift was a setting of the delay, as pairs of age and shift."""
    delay, tracks = stored["delay"], []
    if delay and (drift := delay.pop("drift", None)):
        ages, shifts = zip(*drift, strict=True)
        tracks.append(Track.of(ages, shifts))
    return stored | {"format": 2, "level": Level(tuple(tracks)).to_json()}


class Network(nn.Module):
    def __init__(self, backbone: Backbone, delay: Delay) -> None:
        super().__init__()
        self.backbone, self.delay = backbone, delay


@dataclass(frozen=True)
class Predictor:
    """All that prediction needs.

    Attributes:
        delay: The distribution of the delay, if the method learned one; else `curve` serves.
        weights: The last axis runs over members, whose logits are averaged.
        about: How the model was made, and how its source's files are read.
        level: What the cohort model adds to the backbone's logit.
    """

    encoder: Encoder
    curve: DelayCurve
    backbone: ComponentSpec
    delay: ComponentSpec | None
    weights: dict[str, Floats]
    about: dict[str, Any] = field(default_factory=dict)
    level: Level = field(default_factory=Level)

    @classmethod
    def averaging(cls, models: Sequence["Predictor"]) -> "Predictor":
        """One model whose members are those of several models of the same build."""
        first = models[0]
        weights = {k: np.concatenate([m.weights[k] for m in models], -1) for k in first.weights}
        return replace(first, weights=weights)

    @cached_property
    def network(self) -> Network:
        members = next(iter(self.weights.values())).shape[-1]
        setup = Setup(self.encoder, self.curve, [Trial()] * members, self.backbone)
        backbone = self.backbone.build(Backbone, setup)
        network = Network(backbone, self.delay.build(Delay, setup) if self.delay else Delay(setup))
        for name, parameter in network.named_parameters():
            stored = torch.from_numpy(np.require(self.weights[name], requirements=["C", "W"]))
            parameter.data = stored.view(parameter.shape)
        return network.eval().requires_grad_(False)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "network"}

    def logit(self, codes: Codes, elapsed: Floats | None = None) -> Floats:
        """Of a click made now or, with `elapsed`, that long before the cut-off."""
        return self._by_chunk(self.network.backbone, codes) + self.level.shift(codes, elapsed)

    def cvr(self, codes: Codes, elapsed: Floats | None = None) -> Floats:
        """The chance of converting within the window."""
        return torch.from_numpy(self.logit(codes, elapsed)).sigmoid_().numpy()

    def arrived(self, codes: Codes, elapsed: Floats) -> Floats:
        """The chance that a conversion, if there is one, has come after `elapsed` days."""
        if self.delay is None:
            return self.curve.arrived(elapsed)
        return self._by_chunk(self.network.delay.arrived, codes, elapsed)

    def row_model(self) -> RowModel:
        """This model without its level, for the cohort model to fit one."""
        return RowModel(replace(self, level=Level()).cvr, self.arrived)

    def pending(self, codes: Codes, elapsed: Floats, cvr: Floats) -> Floats:
        """The chance of converting still, for a click that has not after `elapsed` days."""
        return still_converts(cvr, self.arrived(codes, elapsed))

    def _by_chunk(self, function: Callable[..., Any], codes: Codes, *columns: Floats) -> Floats:
        result, size = np.empty(len(codes)), rows_at_once(self.network)
        with torch.no_grad():
            for start in range(0, len(codes), size):
                part = slice(start, start + size)
                extra = (torch.tensor(c[part], dtype=torch.float32)[:, None] for c in columns)
                members: Tensor = function(as_tensor(codes[part]), *extra)
                result[part] = members.mean(1).numpy()
        return result

    def save(self, folder: Path) -> None:
        if folder.exists() and not (folder.is_dir() and _holds_at_most_a_model(folder)):
            raise DefcvrError(f"{folder} holds something other than a model. Choose a new folder.")
        description = {
            "format": FORMAT,
            "about": self.about,
            "backbone": self.backbone.config(),
            "delay": self.delay and self.delay.config(),
            "curve": self.curve.to_json(),
            "encoder": self.encoder.to_json(),
            "level": self.level.to_json(),
        }
        weights = {name: np.ascontiguousarray(values) for name, values in self.weights.items()}
        with atomic(folder) as scratch:
            scratch.mkdir()
            (scratch / _WEIGHTS).write_bytes(save(weights))
            (scratch / _DESCRIPTION).write_text(json.dumps(description, allow_nan=False))

    @staticmethod
    def is_stored_in(folder: Path) -> bool:
        return (folder / _DESCRIPTION).is_file() and (folder / _WEIGHTS).is_file()

    @classmethod
    def load(cls, folder: Path) -> "Predictor":
        if (folder / "model" / _DESCRIPTION).is_file():  # The run's folder names it as well.
            folder /= "model"
        if not (folder / _DESCRIPTION).is_file():
            raise DefcvrError(f"There is no model in {folder}. Give a run's model/ folder.")
        try:
            stored = json.loads((folder / _DESCRIPTION).read_bytes())
            if stored["format"] == 1:
                stored = _from_format_1(stored)
            if stored["format"] != FORMAT:
                raise DefcvrError(
                    f"The model in {folder} has format {stored['format']}, and this version of "
                    f"defcvr reads formats up to {FORMAT}. Upgrade defcvr."
                )
            model = cls(
                Encoder.from_json(stored["encoder"]),
                DelayCurve.from_json(stored["curve"]),
                ComponentSpec.of("backbone", stored["backbone"]),
                stored["delay"] and ComponentSpec.of("delay", stored["delay"]),
                load((folder / _WEIGHTS).read_bytes()),
                stored["about"],
                Level.from_json(stored["level"]),
            )
            model.network  # noqa: B018 - building it proves that the weights fit the description.
        except DefcvrError:
            raise
        except (ValueError, KeyError, TypeError, RuntimeError, OSError, SafetensorError) as error:
            raise DefcvrError(
                f"The model in {folder} is damaged ({type(error).__name__}: {error}). "
                "Restore it from a copy, or train it again."
            ) from None
        return model
