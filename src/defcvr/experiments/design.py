"""From a study's YAML to its stacks: methods x conditions x seeds, each over the grid."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from itertools import product
from pathlib import Path
from typing import Annotated, Any, ClassVar

from defcvr.config import presets
from defcvr.config.recipe import PARTS
from defcvr.config.settings import Count, Settings, one_of
from defcvr.config.trainer import TrainerConfig
from defcvr.data.dataset import Source
from defcvr.data.logs import ClickLog, ClickSource
from defcvr.errors import DefcvrError, suggest
from defcvr.experiments.experiment import Experiment, dotted, flatten
from defcvr.experiments.inputs import opened
from defcvr.experiments.jobs import Search
from defcvr.experiments.rolling import daily_cutoffs, whole

_MOST_TRIALS = 1_000_000
REFERENCES = ("oracle", "counting")
_TUNABLE = tuple(key for key in presets.TRIAL_KEYS if key != "seed")
_COMMON = (*_TUNABLE, *(f"trainer.{setting.name}" for setting in fields(TrainerConfig)))
"""The settings that every method has."""


@dataclass
class Design(Settings):
    """The `study` group; docs/studies.md describes it."""

    prefix: ClassVar[str] = "study."
    name: str = "study"
    description: str = ""
    methods: list[str] = field(default_factory=list)
    variants: dict[str, Any] = field(default_factory=dict)
    fixed: dict[str, Any] = field(default_factory=dict)
    conditions: dict[str, Any] = field(default_factory=dict)
    seeds: Count = 10
    days: Count | None = None
    per: str | None = None
    windows: dict[str, str] = field(default_factory=dict)
    references: bool = True
    untuned: list[str] = field(default_factory=lambda: ["auto", "counting"])
    select: Annotated[str, one_of("val/log_loss", "val/auc")] = "val/log_loss"
    ours: list[str] = field(default_factory=list)
    metrics: list[str] = field(default_factory=list)
    labels: dict[str, str] = field(default_factory=dict)
    published: dict[str, Any] = field(default_factory=dict)
    published_source: str = ""
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Plan:
    """A study on one source.

    Attributes:
        grid: The values to try for each setting of a `Trial`.
        shared: The `trainer` and `metrics` groups.
        folders: The user's own config folders.
    """

    design: Design
    source: Source
    grid: Mapping[str, Sequence[float]]
    folder: Path
    shared: Mapping[str, Any] = field(default_factory=dict)
    folders: Sequence[Path] = ()

    @property
    def methods(self) -> list[str]:
        named = self.design.methods or [
            name for name in presets.options("method", self.folders) if name not in REFERENCES
        ]
        return list(dict.fromkeys([*named, *REFERENCES * self.design.references]))

    def searches(self) -> list[Search]:
        """In the order that lets each draw of the data serve all methods before the next."""
        design, conditions = self.design, dotted(self.design.conditions)
        self._check(conditions)
        of_data = {k: v for k, v in conditions.items() if k.startswith("dataset.")}
        of_method = {k: v for k, v in conditions.items() if k not in of_data}
        variants = [(name, *v) for name in self.methods for v in self._variants(name, of_method)]
        for key in of_method.keys() - {key for _, point, *_ in variants for key in point}:
            raise DefcvrError(f"study.conditions varies '{key}', which none of its methods has.")
        protocol = Experiment.of(self.source, {**variants[0][2], **self.shared}).protocol
        varied = (*of_data, *(["dataset.window"] if design.per else []))
        protocol = {key: value for key, value in protocol.items() if key not in varied}

        searches = []
        numbers: dict[str, int] = {}  # Reports list conditions in the order of their folders.
        for setting, source in self._sources(of_data):
            for replicate, seed, drawn in self._replicates(source):
                for name, condition, config, points in variants:
                    shared = {k: v | config.get(k, {}) for k, v in self.shared.items()}
                    experiment = Experiment.of(drawn, config | shared | {"seed": seed})
                    base = presets.trial_of(config | {"seed": seed})
                    trials = [replace(base, **point) for point in points]
                    both = flatten(setting | condition)
                    number = numbers.setdefault(repr(both), len(numbers))
                    place = f"{name}-{replicate}" + (f"-{number}" if both else "")
                    searches.append(
                        Search(
                            experiment,
                            trials,
                            self.folder / "stacks" / place,
                            name,
                            protocol,
                            both,
                            replicate,
                            design.select,
                            keep_predictions=design.days is not None,
                        )
                    )
        return searches

    def _check(self, conditions: Mapping[str, Any]) -> None:
        for key in self.grid.keys() - set(_TUNABLE):
            raise DefcvrError(f"A grid cannot vary '{key}'. {suggest(key, _TUNABLE)}")
        for where, axes in (("study.conditions", conditions), ("A grid", self.grid)):
            for key, values in axes.items():
                if not (isinstance(values, list | tuple) and values):
                    raise DefcvrError(f"{where} needs a list of values for '{key}'.")
        sizes = map(len, (*self.grid.values(), *conditions.values(), self.methods))
        if (count := math.prod(sizes) * self.design.seeds) > _MOST_TRIALS:
            raise DefcvrError(
                f"The study has {count:,} trials, and the limit is {_MOST_TRIALS:,}. "
                "Use a smaller grid or fewer seeds."
            )
        # A key that only other methods have is no mistake: a study may be run on some of its own.
        known = {*_COMMON, *PARTS}
        for group in (*PARTS, "method"):
            for name in presets.options(group, self.folders):
                preset = presets.read(group, name, self.folders)
                known.update(dotted(preset if group == "method" else {group: preset}))
        for key in dotted(self.design.fixed).keys() - known:
            raise DefcvrError(f"study.fixed has no setting '{key}'. {suggest(key, known)}")

    def _variants(
        self, name: str, conditions: Mapping[str, list[Any]]
    ) -> Iterator[tuple[dict[str, Any], dict[str, Any], list[dict[str, Any]]]]:
        """Each condition that a method meets, with its config and its points of the grid.

        Keys that the method lacks do not apply to it, and what the study sets is not tuned.
        """
        on_log = isinstance(self.source, ClickSource)
        oracle = {"method": "logreg" if on_log else "ips", "delay": "oracle"}
        own = dotted(({"oracle": oracle} | self.design.variants).get(name, {}))
        method, fixed = own.pop("method", name), dotted(self.design.fixed)
        swappable = () if name in REFERENCES else PARTS
        for swap in _points({key: conditions[key] for key in swappable if key in conditions}):
            parts = {key: fixed[key] for key in swappable if key in fixed}
            config = presets.compose(method, parts | own | swap, self.folders)
            known = {*dotted(config), *_COMMON}
            applied = parts | {key: value for key, value in fixed.items() if key in known} | own
            for point in _points({k: values for k, values in conditions.items() if k in known}):
                given = applied | swap | point
                grid = {key: values for key, values in self.grid.items() if key not in given}
                points = _points({} if name in self.design.untuned else grid)
                yield swap | point, presets.compose(method, given, self.folders), points

    def _sources(
        self, conditions: Mapping[str, list[Any]]
    ) -> Iterator[tuple[dict[str, Any], Source]]:
        design = self.design
        for point in _points(conditions):
            values = asdict(self.source)
            for key, value in point.items():
                *groups, last = key.split(".")[1:]
                place = values
                for group in groups:
                    if not isinstance(place := place.setdefault(group, {}), dict):
                        raise DefcvrError(f"study.conditions varies '{key}', which is no setting.")
                place[last] = value
            source = self.source.of(values) if point else self.source
            if design.per is None:
                yield point, source
                continue
            log = _log(source, "study.per")
            windows = design.windows or dict.fromkeys(
                [*whole(log).values(design.per)][:3], log.source.window
            )
            for value, window in windows.items():
                where = log.source.where | {design.per: value}
                yield point | {design.per: value}, log.source.replace(where=where, window=window)

    def _replicates(self, source: Source) -> list[tuple[int, int, Source]]:
        """Each one's number, seed and data: a seed each or, in a rolling study, a test day each."""
        days = self.design.days
        if days is None:
            return [(seed, seed, source) for seed in range(self.design.seeds)]
        log = _log(source, "study.days")
        cutoffs = daily_cutoffs(log, days)
        return [(at, 0, log.at(day, test_days=1).source) for at, day in enumerate(cutoffs)]


def _log(source: Source, setting: str) -> ClickLog:
    if not isinstance(log := opened(source), ClickLog):
        raise DefcvrError(f"{setting} needs a click log: dataset=log, criteo or synthetic_log.")
    return log


def _points(axes: Mapping[str, Sequence[Any]]) -> list[dict[str, Any]]:
    return [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]
