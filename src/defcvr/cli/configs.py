"""The structured configs behind `conf/`, and the objects that a command's config describes."""

from pathlib import Path
from typing import Any

import hydra
from hydra.conf import HydraConf
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from defcvr.cli.arguments import OUTPUT_SUBDIR
from defcvr.cli.filters import restore_columns
from defcvr.config import presets
from defcvr.config.composition import own_choices
from defcvr.config.settings import dotted
from defcvr.config.spec import ComponentSpec
from defcvr.data.dataset import Source
from defcvr.data.logs import CountsSource, CriteoSource, LogSource, SyntheticLogSource
from defcvr.data.ratings import CoatSource, RatingTables, SyntheticSource, YahooSource
from defcvr.errors import DefcvrError
from defcvr.experiments.design import StudyConfig
from defcvr.experiments.experiment import Experiment
from defcvr.experiments.jobs import Job
from defcvr.metrics.scores import Scoring
from defcvr.reports.tracking import WandbSettings

_SOURCES = (
    *(CoatSource, YahooSource, RatingTables, SyntheticSource),
    *(LogSource, CountsSource, CriteoSource, SyntheticLogSource),
)


def register_schemas() -> None:
    store = ConfigStore.instance()
    for source in _SOURCES:
        store.store(source.name, source, "schema", package="_global_.dataset")
    for group, schema in (("metrics", Scoring), ("study", StudyConfig), ("logger", WandbSettings)):
        store.store(group, schema, "schema", package=f"_global_.{group}")


class CommandConfig:
    """A command's composed config.

    Attributes:
        values: The same in plain values, with the option of each group under `choices`.
    """

    def __init__(self, config: DictConfig) -> None:
        self._config = config
        restore_columns(config)
        # Hydra takes its own node out of the config of a running job.
        self.hydra: HydraConf = config.hydra if "hydra" in config else HydraConfig.get()
        self.values: dict[str, Any] = {"choices": own_choices(self.hydra.runtime.choices)}
        presets.refuse_hidden(self.values["choices"], self.config_folders)
        for key in (str(key) for key in config if key != "hydra"):
            value = config[key]
            if OmegaConf.is_config(value):
                value = OmegaConf.to_container(value, resolve=True, throw_on_missing=True)
            self.values[key] = value

    def unresolved(self, group: str) -> Any:
        return OmegaConf.to_container(self._config[group])

    def overridden(self, override: str) -> "CommandConfig":
        """The config of the same command line with one more override."""
        line = [*self.hydra.overrides.hydra, *self.hydra.overrides.task, override]
        return CommandConfig(hydra.compose(self.hydra.job.config_name, line, True))

    @property
    def folder(self) -> Path:
        return Path(self.hydra.runtime.output_dir)

    @property
    def config_folders(self) -> list[Path]:
        """The user's own, from `--config-dir` or `hydra.searchpath`."""
        sources = self.hydra.runtime.config_sources
        return [Path(s.path) for s in sources if s.schema == "file" and s.provider != "main"]

    @property
    def is_built_in(self) -> bool:
        """Whether it names no class but ours, and no folder that might hold one."""
        targets = (str(v) for key, v in dotted(self.values).items() if key.endswith("_target_"))
        return not self.config_folders and all(each.startswith("defcvr.") for each in targets)

    def text(self, key: str) -> str:
        if self.values[key] in (None, ""):
            raise DefcvrError(f"This command needs {key}=...")
        return str(self.values[key])

    def path(self, key: str) -> Path:
        return Path(self.text(key)).expanduser()

    def source(self) -> Source:
        settings, engine = self.values["dataset"], self.values.get("engine", "local")
        kind = OmegaConf.get_type(self._config.dataset)
        if "_target_" in settings:
            spec = ComponentSpec.of("dataset", settings)
            kind = spec.resolve(Source)
            settings = {"name": self.values["choices"]["dataset"]} | spec.arguments
        if not (kind and issubclass(kind, Source)):
            raise DefcvrError(
                "A dataset config must extend a built-in one, as with `defaults: [log]`, or name "
                "a class of your own as its _target_."
            )
        if engine != "local" and "engine" not in settings:
            raise DefcvrError(f"engine={engine} is for dataset=log and dataset=criteo.")
        return kind.of(settings if engine == "local" else settings | {"engine": engine})

    def logger(self) -> WandbSettings | ComponentSpec | None:
        if not (logger := self.values.get("logger")):
            return None
        is_class = "_target_" in logger
        return ComponentSpec.of("logger", logger) if is_class else WandbSettings.of(logger)

    def job(self, folder: Path, group: str | None) -> Job:
        presets.refuse_unknown(self._config, ["hydra", *self.values["choices"]])
        experiment, trial = Experiment.of(self.source(), self.values), presets.trial_of(self.values)
        config = {key: value for key, value in self.values.items() if key != "choices"}
        return Job(experiment, trial, folder, config, self.logger(), group=group)

    def check_stream(self, *own: str) -> None:
        """Refuses the keys that a stream would ignore. `own` are those that its command adds."""
        presets.refuse_offline(self.values)
        presets.refuse_unknown(self._config, ["hydra", *self.values["choices"], *own])

    def hydra_files(self) -> dict[str, str]:
        """The text of each file of the running job's `.hydra/`, by its path within the folder."""
        if (folder := output_subdir(self.hydra)) is None:
            return {}
        contents = {
            "config": self._config,
            "hydra": HydraConfig.instance().cfg,
            "overrides": self.hydra.overrides.task,
        }
        return {f"{folder}/{name}.yaml": OmegaConf.to_yaml(each) for name, each in contents.items()}


def output_subdir(hydra: HydraConf) -> str | None:
    """Where the user wants `.hydra/`, if anywhere.

    Hydra would write it before the command starts, over an earlier run's. So the setting is null
    as far as Hydra knows, and the files are saved together with the results.
    """
    given = [o.partition("=")[2] for o in hydra.overrides.hydra if OUTPUT_SUBDIR.match(o)]
    name = given[0].strip("'\"") if given else ".hydra"
    # A config of the user's own may have set it, and Hydra has then written them.
    if name == "null" or hydra.output_subdir:
        return None
    if Path(name).is_absolute() or ".." in Path(name).parts or not Path(name).parts:
        raise DefcvrError(f"hydra.output_subdir={name} must name a folder within the run's.")
    return Path(name).as_posix()
