"""A predictor's folder on disk. docs/architecture.md describes the format."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from defcvr.cohorts.level import Level
from defcvr.data.curve import DelayCurve
from defcvr.data.encoder import Categorical, Encoder, Numeric
from defcvr.data.times import TimeAxis
from defcvr.errors import DefcvrError
from defcvr.serving.members import Arrays, Stored
from defcvr.serving.migrations import from_format_1
from defcvr.serving.predictor import Predictor, StreamState
from defcvr.system.files import atomic

FORMAT = 2
_DESCRIPTION, _WEIGHTS = "model.json", "weights.safetensors"
_MEMBERS = {
    "additive": "defcvr.serving.members:Additive",
    "backbone": "defcvr.serving.networks:BackboneNetwork",
    "factors": "defcvr.serving.factors:Factors",
    "linked_heads": "defcvr.serving.heads:LinkedHeads",
    "trees": "defcvr.serving.trees:Trees",
}
_DELAYS = {
    "censored": "defcvr.serving.networks:DelayNetwork",
    "proportional_hazards": "defcvr.serving.hazards:ProportionalHazards",
}
"""The class of each stored kind. It is imported only for a model that has such a part."""
_DAMAGE = ValueError, LookupError, TypeError, AttributeError, RuntimeError, OSError, SafetensorError
"""What a description or weights that were edited or cut short lead to."""


def is_stored_in(folder: Path) -> bool:
    return (folder / _DESCRIPTION).is_file() and (folder / _WEIGHTS).is_file()


def save(predictor: Predictor, folder: str | Path) -> None:
    folder = Path(folder).expanduser()
    if folder.exists() and not _holds_at_most_a_model(folder):
        raise DefcvrError(f"{folder} holds something other than a model. Choose a new folder.")
    description, weights = dump(predictor)
    with atomic(folder) as scratch:
        scratch.mkdir()
        (scratch / _WEIGHTS).write_bytes(safetensors.numpy.save(weights))
        (scratch / _DESCRIPTION).write_text(json.dumps(description, allow_nan=False))


def dump(predictor: Predictor) -> tuple[dict[str, Any], Arrays]:
    """The content of the two files. An array's name starts with its part's place."""
    weights: Arrays = {}

    def add(place: str, description: dict[str, Any], arrays: Arrays) -> dict[str, Any]:
        weights.update({f"{place}.{n}": np.require(a, requirements="C") for n, a in arrays.items()})
        return description

    def part(place: str, stored: Stored) -> dict[str, Any]:
        if not type(stored).__module__.startswith("defcvr."):
            raise DefcvrError(
                f"A stored model cannot hold a {type(stored).__name__}. Build it from the members "
                "in defcvr.serving."
            )
        return {"kind": stored.kind} | add(place, *stored.dump())

    stream = predictor.stream
    description = {
        "format": FORMAT,
        "about": predictor.about,
        "members": [part(f"members.{at}", each) for at, each in enumerate(predictor.members)],
        "delay": predictor.delay and part("delay", predictor.delay),
        "value": [part(f"value.{at}", each) for at, each in enumerate(predictor.value)],
        "stream": stream and add("stream", stream.description, stream.arrays),
        "level": predictor.level.to_json(),
        "curve": predictor.curve.to_json(),
        "encoder": predictor.encoder.to_json(),
    }
    return description, weights


def _holds_at_most_a_model(folder: Path) -> bool:
    """Other libraries use the same file names, so the description must be one of ours."""
    if not folder.is_dir():
        return False
    names = {file.name for file in folder.iterdir()}
    if _DESCRIPTION not in names or names - {_DESCRIPTION, _WEIGHTS}:
        return not names
    return bool(re.match(rb'\{"format": \d+, "about": ', (folder / _DESCRIPTION).read_bytes()))


def load(folder: str | Path) -> Predictor:
    """From a model's folder of any format, or from the run's folder that holds it."""
    folder = Path(folder).expanduser()
    if (folder / "model" / _DESCRIPTION).is_file():
        folder /= "model"
    if not (folder / _DESCRIPTION).is_file():
        raise DefcvrError(f"There is no model in {folder}. Give a run's model/ folder.")
    try:
        text = (folder / _DESCRIPTION).read_bytes()
        stored = json.loads(text, parse_float=_finite, parse_constant=_finite)
        if stored["format"] not in (1, FORMAT):
            raise DefcvrError(
                f"The model in {folder} has format {stored['format']}, and this version of "
                f"defcvr reads formats up to {FORMAT}. Upgrade defcvr."
            )
        return restore(stored, safetensors.numpy.load((folder / _WEIGHTS).read_bytes()))
    except DefcvrError:
        raise
    except _DAMAGE as error:
        reason = error if type(error) is ValueError else f"{type(error).__name__}: {error}"
        raise DefcvrError(
            f"The model in {folder} is damaged ({reason}). Restore it from a copy, or train it "
            "again."
        ) from None


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{_DESCRIPTION} holds {text}")
    return number


def restore(stored: dict[str, Any], weights: Arrays) -> Predictor:
    """The inverse of `dump`, for any format. Pickles name this function, so it must not move."""
    encoder, curve = Encoder.from_json(stored["encoder"]), DelayCurve.from_json(stored["curve"])
    _check_encoder(encoder)
    _check_curve(curve)
    if stored["format"] == 1:
        stored, weights = from_format_1(stored, weights, encoder, curve)
    level = Level.from_json(stored["level"])
    _check_level(level, encoder.sizes)
    for name, values in weights.items():
        if np.isnan(values).any():
            raise ValueError(f"'{name}' holds NaN")

    def arrays(place: str) -> Arrays:
        start = f"{place}."
        return {n.removeprefix(start): a for n, a in weights.items() if n.startswith(start)}

    def part(place: str, description: Mapping[str, Any], kinds: Mapping[str, str]) -> Any:
        if (kind := description["kind"]) not in kinds:
            raise DefcvrError(f"The model has a part of the unknown kind '{kind}'. Upgrade defcvr.")
        try:
            part_class = resolve_name(kinds[kind])
        except ModuleNotFoundError as error:
            raise DefcvrError(
                f"The model has a '{kind}' part, which needs {error.name}. Install {error.name}, "
                "or train a model with the default method, which needs no torch."
            ) from None
        return part_class.restore(description, arrays(place), encoder, curve)

    def members(place: str) -> tuple[Any, ...]:
        return tuple(part(f"{place}.{at}", each, _MEMBERS) for at, each in enumerate(stored[place]))

    if not stored["members"]:
        raise ValueError("it has no members")
    predictor = Predictor(
        encoder,
        curve,
        members("members"),
        stored["delay"] and part("delay", stored["delay"], _DELAYS),
        level,
        members("value"),
        None if stored["stream"] is None else StreamState(stored["stream"], arrays("stream")),
        dict(stored["about"]),
    )
    probe = np.zeros((1, len(encoder.columns)), np.int32)
    with np.errstate(over="ignore"):
        value = predictor.conversion_value(probe)
    if not np.isfinite([predictor.logit(probe), predictor.arrived(probe, np.ones(1)), value]).all():
        raise ValueError("its predictions are not finite")
    return predictor


def _ascends(values: Sequence[float], slack: float = 0.0) -> bool:
    return bool((np.diff(np.array(values, float)) >= -slack).all())


def _check_encoder(encoder: Encoder) -> None:
    for field in (*encoder.inputs, *encoder.fine):
        if not isinstance(field, Categorical):
            if not _ascends(field.edges):
                raise ValueError(f"the edges of '{field.name}' do not ascend")
        elif len({*field.values, *field.rare}) < len(field.values) + len(field.rare):
            raise ValueError(f"a value of '{field.name}' stands twice")
    numbers = {field.name for field in encoder.inputs if isinstance(field, Numeric)}
    for fine in encoder.fine:
        if fine.name not in numbers or fine.size > 256:
            raise ValueError(f"the fine bins of '{fine.name}' are too many, or of no number")
    if encoder.cycles and not isinstance(encoder.time_column, str):
        raise ValueError("the column of click times has no name")
    TimeAxis(encoder.zone).wall(0)  # An unknown zone raises a ValueError.
    for side in encoder.attributes:
        if len(side.codes) != encoder.inputs[side.of].size or min(side.codes) < 0:
            raise ValueError(f"'{side.name}' needs a code for each value of its field")


def _check_curve(curve: DelayCurve) -> None:
    rises = _ascends(curve.times) and _ascends([0, *curve.shares, 1], slack=1e-6)
    if not (rises and len(curve.times) == len(curve.shares) > 1):
        raise ValueError("the delay curve does not rise from 0 to 1")
    if not (curve.clock.window > 0 and curve.clock.resolution >= 0):
        raise ValueError("the window is not above 0")


def _check_level(level: Level, sizes: Sequence[int]) -> None:
    for track in level.tracks:
        size = 1 if track.field is None else sizes[track.field]
        if not all(0 <= code < size for code in track.codes):
            raise ValueError("the level shifts a code that its field does not have")
