"""The YAML presets, read without Hydra, for the Python API and for studies."""

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from defcvr.config.recipe import PARTS, Recipe
from defcvr.config.trial import Trial
from defcvr.errors import DefcvrError, suggest

_PACKAGE = Path(__file__).parents[1]
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parents[1] / "conf"
"""A wheel holds the configs inside the package; a checkout, at its root."""
_GROUPS = ("method", "trainer", *PARTS)
TRIAL_KEYS = tuple(field.name for field in fields(Trial))


def importable(folder: str | Path) -> Path:
    """A user's config folder, whose modules this process and its workers can now import."""
    folder = Path(folder).expanduser().resolve()
    if not folder.is_dir():
        raise DefcvrError(f"There is no config folder {folder}. Check --config-dir.")
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
        paths = filter(None, [os.getenv("PYTHONPATH"), str(folder)])
        os.environ["PYTHONPATH"] = os.pathsep.join(paths)
    return folder


def options(group: str, folders: Sequence[Path] = ()) -> dict[str, Path]:
    """A config group's files by name. The user's `folders` win over the built-in ones."""
    return {f.stem: f for root in (CONF, *folders) for f in sorted((root / group).glob("*.yaml"))}


def read(group: str, name: str, folders: Sequence[Path] = ()) -> dict[str, Any]:
    known = options(group, folders)
    if name not in known:
        raise DefcvrError(f"There is no {group} '{name}'. {suggest(name, known)}")
    return OmegaConf.to_container(OmegaConf.load(known[name]))  # type: ignore[return-value]


def compose(
    method: str, overrides: Mapping[str, Any] | None = None, folders: Sequence[Path] = ()
) -> dict[str, Any]:
    """A method's preset with its parts filled in, as the command line composes it.

    An override is a part's option (`"backbone": "fm"`) or a dotted key (`"backbone.dim": 8`).
    """
    overrides = dict(overrides or {})
    chosen = {"backbone": "logreg", "delay": "none", "selection": "none"}
    layers = _layers(method, chosen, folders)
    chosen = {part: overrides.pop(part, chosen[part]) for part in PARTS}
    parts = {part: read(part, name, folders) for part, name in chosen.items()}
    config = OmegaConf.merge(parts, *layers, {"choices": {"method": method, **chosen}})
    assert isinstance(config, DictConfig)
    for key, value in overrides.items():
        if (group := key.partition(".")[0]) not in (known := (*_GROUPS, *TRIAL_KEYS)):
            raise DefcvrError(f"There is no setting '{key}'. {suggest(group, known)}")
        OmegaConf.update(config, key, value)
    return OmegaConf.to_container(config, resolve=True)  # type: ignore[return-value]


def _layers(method: str, chosen: dict[str, str], folders: Sequence[Path]) -> list[dict[str, Any]]:
    """A preset's values after those of the presets that it extends; its parts go into `chosen`."""
    preset, layers = read("method", method, folders), []
    for entry in preset.pop("defaults", []):
        if isinstance(entry, dict):
            chosen |= {key.removeprefix("override /"): name for key, name in entry.items()}
        elif entry != "_self_":
            layers += _layers(entry, chosen, folders)
    return [*layers, preset]


def load(
    method: str, overrides: Mapping[str, Any] | None = None, folders: Sequence[Path] = ()
) -> Recipe:
    return Recipe.of(compose(method, overrides, folders))


def trial_of(config: Mapping[str, Any]) -> Trial:
    return Trial(**{key: config[key] for key in TRIAL_KEYS if key in config})
