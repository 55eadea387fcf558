"""What a `method=` option describes, in plain values that need neither torch nor Hydra."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from defcvr.config.spec import ComponentSpec

Config = Mapping[str, Any]
"""A method's composed settings."""
PARTS = ("backbone", "delay", "selection")
_USUAL_METHOD = "defcvr.methods.Method"


@dataclass(frozen=True)
class Recipe:
    """A method and its three parts.

    Attributes:
        name: The preset's.
        method: A LightningModule of `defcvr.methods`, or an estimator of `defcvr.estimators`.
        scheduler: One of torch's schedulers of the learning rate.
        callbacks: The user's Lightning callbacks.
    """

    name: str
    method: ComponentSpec
    backbone: ComponentSpec
    delay: ComponentSpec
    selection: ComponentSpec
    scheduler: ComponentSpec | None = None
    callbacks: tuple[ComponentSpec, ...] = ()

    @classmethod
    def of(cls, config: Config) -> "Recipe":
        """From a composed config; its `choices` are the options taken from each group."""
        method = {"_target_": _USUAL_METHOD, **(config.get("method") or {})}
        scheduler, callbacks = config.get("scheduler"), config.get("callbacks") or {}
        return cls(
            config["choices"]["method"],
            ComponentSpec.of("method", method),
            ComponentSpec.of("backbone", config["backbone"]),
            ComponentSpec.of("delay", config["delay"]),
            ComponentSpec.of("selection", config["selection"]),
            ComponentSpec.of("scheduler", scheduler) if scheduler else None,
            tuple(ComponentSpec.of(f"callbacks.{name}", each) for name, each in callbacks.items()),
        )

    def config(self) -> dict[str, Any]:
        """The inverse of `of`."""
        specs = self.method, self.backbone, self.delay, self.selection, self.scheduler
        callbacks = {c.group.removeprefix("callbacks."): c.config() for c in self.callbacks}
        groups = {spec.group: spec.config() for spec in specs if spec}
        return {"choices": {"method": self.name}, **groups, "callbacks": callbacks}
