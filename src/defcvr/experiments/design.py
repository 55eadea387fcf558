"""From a study's YAML to its stacks: methods x conditions x seeds, each over the grid."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import product
from pathlib import Path
from typing import Annotated, Any, ClassVar

from defcvr import presets
from defcvr.data.dataset import Source
from defcvr.data.logs import ClickSource
from defcvr.errors import DefcvrError, suggest
from defcvr.experiments.experiment import Experiment, flatten
from defcvr.experiments.jobs import Search
from defcvr.files import fingerprint
from defcvr.settings import Count, Settings, one_of

_MOST_TRIALS = 1_000_000
REFERENCES = ("oracle", "counting")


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
        design, conditions = self.design, self.design.conditions
        tunable = [key for key in presets.TRIAL_KEYS if key != "seed"]
        for key in self.grid.keys() - set(tunable):
            raise DefcvrError(f"A grid cannot vary '{key}'. {suggest(key, tunable)}")
        for key, values in conditions.items():
            if not (isinstance(values, list) and values):
                raise DefcvrError(f"study.conditions needs a list of values for '{key}'.")
        axes = (*self.grid.values(), *conditions.values(), self.methods)
        if (count := math.prod(map(len, axes)) * design.seeds) > _MOST_TRIALS:
            raise DefcvrError(
                f"The study has {count:,} trials, and the limit is {_MOST_TRIALS:,}. "
                "Use a smaller grid or fewer seeds."
            )
        of_data = {k: v for k, v in conditions.items() if k.startswith("dataset.")}
        of_method = {k: v for k, v in conditions.items() if k not in of_data}
        variants = [(name, *v) for name in self.methods for v in self._variants(name, of_method)]
        for key in of_method.keys() - {key for _, condition, _ in variants for key in condition}:
            raise DefcvrError(f"study.conditions varies '{key}', which none of its methods has.")
        protocol = Experiment.of(self.source, {**variants[0][2], **self.shared}).protocol
        varied = (*of_data, *(["dataset.window"] if design.per else []))
        protocol = {key: value for key, value in protocol.items() if key not in varied}

        searches = []
        for setting, source in self._sources(of_data):
            for replicate, seed, drawn in self._replicates(source):
                for name, condition, config in variants:
                    shared = {k: v | config.get(k, {}) for k, v in self.shared.items()}
                    experiment = Experiment.of(drawn, config | shared | {"seed": seed})
                    grid = {} if name in design.untuned else self.grid
                    base = presets.trial_of(config | {"seed": seed})
                    trials = [replace(base, **point) for point in _points(grid)]
                    both = setting | condition
                    place = f"{name}-{replicate}" + (f"-{fingerprint(both)[:8]}" if both else "")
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

    def _variants(
        self, name: str, conditions: Mapping[str, list[Any]]
    ) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
        """A method's config under each condition. Keys that it lacks do not apply to it."""
        on_log = isinstance(self.source, ClickSource)
        oracle = {"method": "logreg" if on_log else "ips", "delay": "oracle"}
        own = dict(({"oracle": oracle} | self.design.variants).get(name, {}))
        method = own.pop("method", name)
        known = {*flatten(presets.compose(method, own, self.folders)), *presets.TRIAL_KEYS}
        known |= {"backbone", "delay", "selection"} if name not in REFERENCES else set()
        fixed = {key: value for key, value in flatten(self.design.fixed).items() if key in known}
        for point in _points({key: values for key, values in conditions.items() if key in known}):
            yield point, presets.compose(method, fixed | own | point, self.folders)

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
                    place = place.setdefault(group, {})
                place[last] = value
            source = self.source.of(values) if point else self.source
            if design.per is None:
                yield point, source
                continue
            log = _log(source, "study.per")
            windows = design.windows or dict.fromkeys([*log.values(design.per)][:3], log.window)
            for value, window in windows.items():
                where = log.where | {design.per: value}
                yield point | {design.per: value}, log.replace(where=where, window=window)

    def _replicates(self, source: Source) -> list[tuple[int, int, Source]]:
        """Each one's number, seed and data: a seed each or, in a rolling study, a test day each."""
        days = self.design.days
        if days is None:
            return [(seed, seed, source) for seed in range(self.design.seeds)]
        log = _log(source, "study.days")
        span = log.span()
        last = math.floor(min(math.floor(span.last_click) + 1, span.end - span.clock.window) + 1e-3)
        first = span.cutoff if log.as_of is not None else last - days
        if first <= span.first_click or first + days > last:
            raise DefcvrError(
                f"study.days={days} needs that many days of clicks with final labels, and clicks "
                f"before them to train on. Clicks start at {span.label(span.first_click)}, and "
                f"labels are final up to {span.label(last)}. Shorten study.days or "
                "dataset.window, or move dataset.as_of."
            )
        return [(day, 0, log.at(first + day, test_days=1)) for day in range(days)]


def _log(source: Source, setting: str) -> ClickSource:
    if not isinstance(source, ClickSource):
        raise DefcvrError(f"{setting} needs a click log: dataset=log, criteo or synthetic_log.")
    return source


def _points(axes: Mapping[str, Sequence[Any]]) -> list[dict[str, Any]]:
    return [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]
