"""Hydra's composition outside a command, and short messages for its errors."""

import json
import re
import threading
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, cast

from hydra import initialize_config_dir
from hydra.core.config_loader import ConfigLoader
from hydra.core.global_hydra import GlobalHydra
from hydra.core.utils import JobRuntime
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from hydra.version import VersionBase
from omegaconf import OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException
from yaml import YAMLError

from defcvr.errors import DefcvrError, suggest

CONFIG_ERRORS = (HydraException, OmegaConfBaseException, YAMLError)
_LOCK = threading.Lock()  # Hydra keeps its state in singletons.


def compose(name: str | None, choices: Mapping[str, Any], path: Sequence[Path]) -> dict[str, Any]:
    """The config `name` in plain values, unresolved, with each group's option under `choices`.

    Args:
        choices: The option, or list of options, to take from each group. None leaves it out.
        path: The folders to search: the built-in one, then the user's.
    """
    choices = {**choices, "hydra.searchpath": [folder.as_posix() for folder in path[1:]]}
    overrides = [
        f"~{group}" if option is None else f"{group}={json.dumps(option, ensure_ascii=False)}"
        for group, option in choices.items()
    ]
    with _LOCK:
        version = VersionBase.instance()
        callers_version = version.version_base
        try:
            config = _loader(path[0]).load_configuration(name, overrides, RunMode.RUN)
        except CONFIG_ERRORS as error:
            raise DefcvrError(explain(error)) from error
        finally:
            version.version_base = callers_version
    values = cast(dict[str, Any], OmegaConf.to_container(config))
    return {"choices": own_choices(values.pop("hydra")["runtime"]["choices"]), **values}


@cache
def _loader(folder: Path) -> ConfigLoader:
    """A loader of our own. Hydra makes one only as the global one, so the caller's steps aside."""
    hydra = GlobalHydra.instance()
    callers, hydra.hydra = hydra.hydra, None
    try:
        initialize_config_dir(str(folder), JobRuntime().get("name"), version_base="1.3")
        return hydra.config_loader()
    finally:
        hydra.hydra = callers


def own_choices(choices: Mapping[str, Any]) -> dict[str, str]:
    """The option taken from each of our groups, in the order of the defaults list."""
    return {g: name for g, name in reversed([*choices.items()]) if name and "/" not in g}


def resolve(config: dict[str, Any], context: dict[str, Any]) -> dict[str, Any]:
    """`config` with its interpolations filled in. They may also refer to `context`."""
    try:
        node = OmegaConf.create(config | context)
        values = OmegaConf.to_container(node, resolve=True, throw_on_missing=True)
    except CONFIG_ERRORS as error:
        raise DefcvrError(explain(error)) from error
    return {key: cast(dict[str, Any], values)[key] for key in config}


def explain(error: Exception) -> str:
    """One or two sentences for any of `CONFIG_ERRORS`."""
    text = str(error)
    if isinstance(error, MissingConfigException) and error.options and error.missing_cfg_file:
        group, _, name = error.missing_cfg_file.rpartition("/")
        if (group, name) == ("hydra/sweeper", "optuna"):
            return "Bayesian search needs Hydra's Optuna sweeper: pip install 'defcvr[optuna]'."
        return f"There is no {group} '{name}'. {suggest(name, error.options)}"
    if isinstance(error, MissingMandatoryValue):
        return f"This command needs {error.full_key}=..."
    if isinstance(error, YAMLError):
        return f"A config is not valid YAML: {' '.join(text.split())}."
    if found := re.match(r"Could not override '(.+?)'", text):
        if found[1].startswith("trainer."):
            return f"There is no setting '{found[1]}'. For one of Lightning's, write +{found[1]}."
        remedy = "Add --help to list the settings."
        if found[1] in ("dataset.path", "dataset.click_time", "dataset.conversion_time"):
            remedy = f"To train on your own log, add dataset=log. {remedy}"
        return f"There is no setting '{found[1]}' here. {remedy}"
    if found := re.match(r"(?s)In '.*full_key: (dataset\.\S+)", text):
        return (
            f"This study or preset sets {found[1]}, which this dataset does not have. Choose "
            "the other kind of data: ratings (ratings, synthetic, coat, yahoo) or a click log "
            "(log, criteo, synthetic_log)."
        )
    if found := re.match(r"Ambiguous value for argument '(.+)'", text):
        return f"{found[1]} holds several values. Add -m to sweep over them, or write [a,b]."
    lines = [str(part).splitlines()[0] for part in (error, error.__cause__) if str(part or "")]
    return ": ".join(dict.fromkeys(line.rstrip(".") for line in lines)) + "."
