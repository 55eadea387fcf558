"""From a study's YAML to its jobs: methods x conditions x seeds, each over the grid."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from itertools import product
from pathlib import Path
from typing import Annotated, Any, ClassVar

from defcvr.config import presets
from defcvr.config.recipe import PARTS
from defcvr.config.settings import Count, Settings, dotted, one_of, updated
from defcvr.config.trial import Trial
from defcvr.data.dataset import Source
from defcvr.data.logs import ClickLog, ClickSource
from defcvr.errors import DefcvrError, suggest
from defcvr.experiments.experiment import Experiment, as_recorded
from defcvr.experiments.inputs import opened
from defcvr.experiments.jobs import TuningJob
from defcvr.experiments.rolling import daily_cutoffs, whole

_MOST_TRIALS = 1_000_000
REFERENCES = ("oracle", "counting")
_TUNABLE = tuple(key for key in presets.TRIAL_KEYS if key != "seed")


@dataclass
class StudyConfig(Settings):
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
class _Variant:
    """A method under one condition of its own settings.

    Attributes:
        config: Not yet resolved, since it may refer to the seed, the data or the grid's settings.
        points: The points of the grid that it is tuned over.
    """

    name: str
    condition: dict[str, Any]
    config: dict[str, Any]
    points: list[dict[str, Any]]

    def on(self, source: Source, seed: int) -> tuple[Experiment, list[Trial]]:
        configs = [presets.resolved(self.config | p | {"seed": seed}, source) for p in self.points]
        for group in (*presets.GROUPS, "method"):
            if any(config.get(group) != configs[0].get(group) for config in configs):
                raise DefcvrError(
                    f"The {group} of {self.name} refers to a setting of the grid, whose trials are "
                    "one fit. Set that in study.fixed or study.conditions."
                )
        return Experiment.of(source, configs[0]), [presets.trial_of(config) for config in configs]


@dataclass(frozen=True)
class StudyPlan:
    """A study on one source, in one folder.

    Attributes:
        grid: The values to try for each setting of a `Trial`.
        shared: The groups that all methods start from, such as `trainer` and `metrics`.
        config_folders: The user's own.
    """

    config: StudyConfig
    source: Source
    grid: Mapping[str, Sequence[float]]
    folder: Path
    shared: Mapping[str, Any]
    config_folders: Sequence[Path]

    @property
    def methods(self) -> list[str]:
        every = presets.options("method", self.config_folders)
        named = self.config.methods or [name for name in every if name not in REFERENCES]
        references = REFERENCES if self.config.references else ()
        return list(dict.fromkeys([*named, *references]))

    def jobs(self) -> list[TuningJob]:
        """In the order that lets each draw of the data serve all methods before the next."""
        study, conditions = self.config, dotted(self.config.conditions)
        self._check_axes(conditions)
        of_data = {k: v for k, v in conditions.items() if k.startswith("dataset.")}
        of_method = {k: v for k, v in conditions.items() if k not in of_data}
        variants = [variant for name in self.methods for variant in self._variants(name, of_method)]
        self._check_names(of_method, variants)
        varied = [*of_data, "dataset.window"] if study.per else of_data
        protocol = variants[0].on(self.source, 0)[0].protocol
        protocol = {key: value for key, value in protocol.items() if key not in varied}

        jobs = []
        numbers: dict[str, int] = {}  # Reports list conditions in the order of their folders.
        for data_condition, source in self._sources(of_data):
            for (replicate, seed, drawn), variant in product(self._replicates(source), variants):
                condition = as_recorded(data_condition | variant.condition)
                number = numbers.setdefault(repr(condition), len(numbers))
                place = f"{variant.name}-{replicate}" + (f"-{number}" if condition else "")
                job = TuningJob(
                    *variant.on(drawn, seed),
                    folder=self.folder / "stacks" / place,
                    name=variant.name,
                    protocol=protocol,
                    condition=condition,
                    replicate=replicate,
                    select=study.select,
                    keep_predictions=study.days is not None,
                )
                jobs.append(job)
        return jobs

    def _variants(self, name: str, conditions: Mapping[str, list[Any]]) -> Iterator[_Variant]:
        """Settings that the method lacks do not apply to it, and what a study sets is not tuned."""
        on_log = isinstance(self.source, ClickSource)
        oracle = {"method": "logreg" if on_log else "ips", "delay": "oracle"}
        own = dotted(({"oracle": oracle} | self.config.variants).get(name, {}))
        preset = own.pop("method", name)
        fixed = {key: value for key, value in dotted(self.config.fixed).items() if key not in own}
        groups = [g for g in presets.GROUPS if not (name in REFERENCES and g in PARTS)]
        for options in _points(_among(conditions, groups)):
            overrides = _among(fixed, groups) | own | options
            config = presets.unresolved(preset, overrides, self.config_folders, self.shared)
            known = _settings_of(config, [*fixed, *conditions])
            for point in _points(_among(conditions, known)):
                settings = _among(fixed, known) | point
                grid = {k: values for k, values in self.grid.items() if k not in own | settings}
                points = _points({} if name in self.config.untuned else grid)
                yield _Variant(name, options | point, updated(config, settings), points)

    def _sources(
        self, conditions: Mapping[str, list[Any]]
    ) -> Iterator[tuple[dict[str, Any], Source]]:
        """The source under each condition of the data, and for each value of `study.per`."""
        study = self.config
        for point in _points(conditions):
            values = updated({"dataset": asdict(self.source)}, point)["dataset"]
            source = self.source.of(values) if point else self.source
            if study.per is None:
                yield point, source
                continue
            log = _log(source, "study.per")
            windows = study.windows
            if not windows:
                most_frequent = [*whole(log).values(study.per)][:3]
                windows = dict.fromkeys(most_frequent, log.source.window)
            for value, window in windows.items():
                where = log.source.where | {study.per: value}
                yield point | {study.per: value}, log.source.replace(where=where, window=window)

    def _replicates(self, source: Source) -> list[tuple[int, int, Source]]:
        """Each one's number, seed and data: a seed each or, in a rolling study, a test day each."""
        days = self.config.days
        if days is None:
            return [(seed, seed, source) for seed in range(self.config.seeds)]
        log = _log(source, "study.days")
        cutoffs = daily_cutoffs(log, days)
        return [(at, 0, log.at(day, test_days=1).source) for at, day in enumerate(cutoffs)]

    def _check_axes(self, conditions: Mapping[str, Any]) -> None:
        if others := [key for key in self.grid if key not in _TUNABLE]:
            raise DefcvrError(f"A grid cannot vary '{others[0]}'. {suggest(others[0], _TUNABLE)}")
        for where, axes in (("study.conditions", conditions), ("A grid", self.grid)):
            for key, values in axes.items():
                if not (isinstance(values, list | tuple) and values):
                    raise DefcvrError(f"{where} needs a list of values for '{key}'.")
        sizes = map(len, (*self.grid.values(), *conditions.values(), self.methods))
        if (count := math.prod(sizes) * self.config.seeds) > _MOST_TRIALS:
            raise DefcvrError(
                f"The study has {count:,} trials, and the limit is {_MOST_TRIALS:,}. "
                "Use a smaller grid or fewer seeds."
            )

    def _check_names(self, conditions: Mapping[str, Any], variants: list[_Variant]) -> None:
        for key in conditions:
            if not any(key in variant.condition for variant in variants):
                raise DefcvrError(
                    f"study.conditions varies '{key}', which none of its methods has."
                )
        fixed = dotted(self.config.fixed)
        known = {*presets.GROUPS}.union(*(_settings_of(each.config, fixed) for each in variants))
        for key in fixed:
            # A setting of other methods is no mistake: a study may be run on some of its own.
            if key not in known and key not in (known := known | self._settings_in_files()):
                raise DefcvrError(f"study.fixed has no setting '{key}'. {suggest(key, known)}")

    def _settings_in_files(self) -> set[str]:
        found: set[str] = set()
        for group in (*presets.GROUPS, "method"):
            for name in presets.options(group, self.config_folders):
                values = presets.read(group, name, self.config_folders)
                found.update(dotted(values if group == "method" else {group: values}))
        return found


def _log(source: Source, setting: str) -> ClickLog:
    if not isinstance(log := opened(source), ClickLog):
        raise DefcvrError(f"{setting} needs a click log: dataset=log, criteo or synthetic_log.")
    return log


def _settings_of(config: Mapping[str, Any], wanted: Iterable[str]) -> set[str]:
    """What a study may set for a method. The trainer takes any `wanted` name, and checks it."""
    own = {key for key in dotted(config) if not key.startswith(("choices.", "metrics."))} - {"seed"}
    return own | {key for key in wanted if key.startswith("trainer.")}


def _among(values: Mapping[str, Any], keys: Collection[str]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key in keys}


def _points(axes: Mapping[str, Sequence[Any]]) -> list[dict[str, Any]]:
    """Every combination of one value from each axis."""
    return [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]
