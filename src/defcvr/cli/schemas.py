"""The structured configs behind `conf/`, and the objects that a composed config describes."""

from pathlib import Path
from typing import Any

from hydra.core.config_store import ConfigStore
from omegaconf import DictConfig, OmegaConf

from defcvr.config import presets
from defcvr.config.spec import ComponentSpec
from defcvr.data.dataset import Source
from defcvr.data.logs import CriteoSource, LogSource, SyntheticLogSource
from defcvr.data.ratings import CoatSource, SyntheticSource, YahooSource
from defcvr.errors import DefcvrError, suggest
from defcvr.experiments.design import Design
from defcvr.experiments.experiment import Experiment
from defcvr.experiments.jobs import Job
from defcvr.metrics.scores import Scoring
from defcvr.reports.tracking import WandbSettings

_SOURCES = CoatSource, YahooSource, SyntheticSource, LogSource, CriteoSource, SyntheticLogSource
_JOB_KEYS = ("choices", "method", "metrics", "callbacks", *presets.TRIAL_KEYS)


def register() -> None:
    store = ConfigStore.instance()
    for source in _SOURCES:
        store.store(source.name, source, "schema", package="_global_.dataset")
    for group, schema in (
        ("metrics", Scoring),
        ("study", Design),
        ("logger", WandbSettings),
    ):
        store.store(group, schema, "schema", package=f"_global_.{group}")


def plain(config: DictConfig, choices: Any) -> dict[str, Any]:
    """A command's config in plain values, with the option that was taken from each group."""
    keys = [str(key) for key in config if key != "hydra"]
    values: dict[str, Any] = {"choices": {k: v for k, v in choices.items() if "/" not in k}}
    for key in keys:
        node = config[key]
        is_group = OmegaConf.is_config(node)
        values[key] = (
            OmegaConf.to_container(node, resolve=True, throw_on_missing=True) if is_group else node
        )
    return values


def source_of(config: DictConfig, values: dict[str, Any]) -> Source:
    kind = OmegaConf.get_type(config.dataset)
    if not (kind and issubclass(kind, Source)):
        raise DefcvrError("A dataset config must extend a built-in one, as in `defaults: [log]`.")
    return kind.of(values["dataset"])


def logger_of(values: dict[str, Any]) -> WandbSettings | ComponentSpec | None:
    if not (logger := values.get("logger")):
        return None
    return ComponentSpec.of("logger", logger) if "_target_" in logger else WandbSettings.of(logger)


def job_of(config: DictConfig, choices: Any, folder: Path, group: str | None) -> Job:
    values = plain(config, choices)
    for key in values.keys() - {*_JOB_KEYS, *choices}:  # Hydra lets `+key=value` add anything.
        raise DefcvrError(f"There is no setting '{key}'. {suggest(key, _JOB_KEYS)}")
    experiment = Experiment.of(source_of(config, values), values)
    del values["choices"]
    return Job(experiment, presets.trial_of(values), folder, values, logger_of(values), group=group)
