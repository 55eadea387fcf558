"""From each released format of a stored model to the next."""

from itertools import accumulate
from typing import Any

from defcvr.cohorts.level import Level, Track
from defcvr.config.spec import ComponentSpec
from defcvr.data.encoder import Encoder
from defcvr.serving.members import Arrays
from defcvr.serving.names import to_stored_name


def from_format_1(stored: dict[str, Any], weights: Arrays) -> tuple[dict[str, Any], Arrays]:
    """Format 1 had one backbone and named classes by import path.

    It had no level: a drift was a setting of the delay, as pairs of age and shift. The hash of the
    crosses added to each code the sizes of the fields before it.
    """
    encoder, delay, tracks = Encoder.from_json(stored["encoder"]), stored["delay"], []
    if delay and (drift := delay.pop("drift", None)):
        ages, shifts = zip(*drift, strict=True)
        tracks.append(Track.of(ages, shifts))
    network = {
        "backbone": to_stored_name(ComponentSpec.of("backbone", stored["backbone"])),
        "sizes": encoder.sizes,
        "pairs": encoder.pairs,
        "cross_bits": encoder.cross_bits,
        "hash_keys": list(accumulate(encoder.sizes[:-1], initial=0)),
        "copies": next(iter(weights.values())).shape[-1],
        "seed": 0,
        "has_buffers": False,
    }
    if delay:
        name = to_stored_name(ComponentSpec.of("delay", delay))
        delay = network | {"kind": "censored", "delay": name}
    description = stored | {
        "format": 2,
        "members": [network | {"kind": "backbone", "scale": 1.0, "biases": True}],
        "delay": delay,
        "value": [],
        "stream": None,
        "level": Level(tuple(tracks)).to_json(),
    }
    renamed = {
        name.replace("backbone.", "members.0.", 1) if name.startswith("backbone.") else name: values
        for name, values in weights.items()
    }
    return description, renamed
