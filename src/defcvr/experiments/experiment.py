"""A method on a source, described in plain values that can be compared and sent to a worker."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from defcvr.config.recipe import PARTS, Recipe
from defcvr.config.trainer import TrainerConfig
from defcvr.data.dataset import Source
from defcvr.metrics.scores import Scoring
from defcvr.reports.records import Scalar
from defcvr.system.files import fingerprint

_INCIDENTAL = ("dataset.cache", "dataset.url", "trainer.checkpoint_seconds")
"""Settings that change no result."""


@dataclass(frozen=True)
class Experiment:
    """All that the trials of one stack share.

    Attributes:
        seed: Draws the split, any simulated delays, and the batches.
        choices: The option that was taken from each part's config group.
    """

    source: Source
    recipe: Recipe
    training: TrainerConfig = field(default_factory=TrainerConfig)
    scoring: Scoring = field(default_factory=Scoring)
    seed: int = 0
    choices: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, source: Source, config: Mapping[str, Any]) -> "Experiment":
        return cls(
            source,
            Recipe.of(config),
            TrainerConfig.of(config.get("trainer", {})),
            Scoring.of(config.get("metrics", {})),
            config.get("seed", 0),
            {part: config["choices"][part] for part in PARTS},
        )

    @property
    def protocol(self) -> dict[str, Scalar]:
        """What must agree for two scores to be comparable."""
        return flatten({"dataset": asdict(self.source), "metrics": asdict(self.scoring)})

    @property
    def settings(self) -> dict[str, Scalar]:
        """What tuning may choose among, apart from the trial's own settings."""
        parts = {part: getattr(self.recipe, part).arguments for part in PARTS}
        trainer = asdict(self.training)
        trainer |= trainer.pop("lightning")
        nested = {"method": self.recipe.method.arguments, **parts, "trainer": trainer}
        nested |= {
            s.group: s.config() for s in (self.recipe.scheduler, *self.recipe.callbacks) if s
        }
        return {**self.choices, **flatten(nested)}

    def key(self) -> str:
        """A name that changes whenever the result could."""
        training = replace(self.training, checkpoint_seconds=0)
        return fingerprint(self.protocol, self.source.stamp(), self.recipe, training, self.seed)


def dotted(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings under keys such as `backbone.dim`."""
    flat: dict[str, Any] = {}
    for name, value in values.items():
        key = f"{prefix}{name}"
        flat |= dotted(value, f"{key}.") if isinstance(value, Mapping) else {key: value}
    return flat


def flatten(values: Mapping[str, Any]) -> dict[str, Scalar]:
    """Settings as a record holds them: dotted, with lists as text, and only those that matter."""
    return {
        key: str(value) if isinstance(value, list | tuple) else value
        for key, value in dotted(values).items()
        if key not in _INCIDENTAL
    }
