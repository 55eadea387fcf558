"""From each released format of a stored model to the next."""

from itertools import accumulate
from typing import Any

from defcvr.cohorts.level import Level, Track
from defcvr.config.spec import ComponentSpec
from defcvr.data.curve import DelayCurve
from defcvr.data.encoder import Encoder
from defcvr.serving.conversion import numpy_delay, numpy_members
from defcvr.serving.members import Arrays
from defcvr.serving.names import to_stored_name


def from_format_1(
    stored: dict[str, Any], weights: Arrays, encoder: Encoder, curve: DelayCurve
) -> tuple[dict[str, Any], Arrays]:
    """Format 1 had one backbone, named classes by import path, and had no parts in NumPy.

    It had no level: a drift was a setting of the delay, as pairs of age and shift. The hash of the
    crosses added to each code the sizes of the fields before it.
    """
    delay, tracks = stored["delay"], []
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
    arrays: Arrays = {}

    def own(part: str) -> Arrays:
        return {n.partition(".")[2]: a for n, a in weights.items() if n.startswith(f"{part}.")}

    def placed(place: str, kind: str, description: dict[str, Any], named: Arrays) -> dict[str, Any]:
        arrays.update({f"{place}.{name}": values for name, values in named.items()})
        return description | {"kind": kind}

    backbone = network | {"scale": 1.0, "biases": True}, own("backbone")
    members = [
        placed(f"members.{at}", member.kind, *member.dump())
        for at, member in enumerate(numpy_members(*backbone))
    ] or [placed("members.0", "backbone", *backbone)]
    if delay:
        censored = network | {"delay": to_stored_name(ComponentSpec.of("delay", delay))}
        if hazards := numpy_delay(censored, own("delay"), curve):
            delay = placed("delay", hazards.kind, *hazards.dump())
        else:
            delay = placed("delay", "censored", censored, own("delay"))
    description = stored | {
        "members": members,
        "delay": delay,
        "value": [],
        "stream": None,
        "level": Level(tuple(tracks)).to_json(),
    }
    return description, arrays
