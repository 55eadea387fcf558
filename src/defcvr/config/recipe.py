"""What to train and how: plain values, which need neither torch nor Hydra."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from defcvr.config.spec import ComponentSpec

PARTS = ("backbone", "delay", "selection")
_SCHEDULE = "defcvr.methods.Method"


@dataclass(frozen=True)
class Recipe:
    """A method: a training schedule and its three parts."""

    name: str
    schedule: ComponentSpec
    backbone: ComponentSpec
    delay: ComponentSpec
    selection: ComponentSpec

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> "Recipe":
        """From a composed config; its `choices` are the options taken from each group."""
        schedule = ComponentSpec.of(
            "method", {"_target_": _SCHEDULE, **(config.get("method") or {})}
        )
        parts = (ComponentSpec.of(part, config[part]) for part in PARTS)
        return cls(config["choices"]["method"], schedule, *parts)
