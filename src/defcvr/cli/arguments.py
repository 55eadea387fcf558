"""From what people type to what Hydra's argument parser and override grammar accept."""

import os
import re
from pathlib import Path

from defcvr.config import presets
from defcvr.errors import DefcvrError

_TEXT = re.compile(
    r"dataset\.(path|conversions|click_time|conversion_time|key|weight|propensity|clicked|as_of"
    r"|observed_until|date_format|timezone|url|where\..+)|hydra\.(run|sweep)\.dir|study\.per"
    r"|model|input|output|folder|by|elapsed|click_time|as_of|logger\.(project|entity)|project|entity"
)
_LISTS = ("dataset.categorical", "dataset.numeric", "dataset.missing")
_ITEM = re.compile(r"""\s*('(?:\\.|[^'])*'|"(?:\\.|[^"])*"|[^,]+)\s*(?:,|$)""")
_OPEN = re.compile(r"(dataset\.where|study\.(fixed|conditions|variants|windows|labels))\..+")
"""Groups whose keys are the user's to choose, and so need no `+`."""
OUTPUT_SUBDIR = re.compile(r"\+*hydra\.output_subdir=")
_NO_SUBDIR = "hydra.output_subdir=null"
_SHOWING = ("-c", "--cfg", "-i", "--info")
_FLAGS_WITH_VALUE = (
    "-c",
    "--cfg",
    "-p",
    "--package",
    "-cd",
    "--config-dir",
    "-cp",
    "--config-path",
    "-cn",
    "--config-name",
)


def for_hydra(command: str, arguments: list[str]) -> list[str]:
    """Flags first, grids spelled out, and text quoted. Applying it twice changes nothing more."""
    flags, overrides = [], []
    remaining = iter(arguments)
    for argument in remaining:
        if argument in _FLAGS_WITH_VALUE:
            flags += [argument, next(remaining, "")]
        elif argument.startswith("--config-dir="):
            flags += argument.split("=", 1)
        elif argument.startswith("-"):
            flags.append("--multirun" if argument == "-m" else argument)
        elif command == "report" and (Path(argument).is_dir() or "=" not in argument):
            overrides.append(f"folder={argument}")
        else:
            overrides.append(argument)
    folders = [presets.importable(folder) for folder in config_folders(flags)]
    if any(flag.partition("=")[0] in _SHOWING for flag in flags):  # Hydra refuses these with -m.
        flags = [flag for flag in flags if flag != "--multirun"]
        overrides = [o for o in overrides if command != "train" or not o.startswith("grid=")]
    if command == "train" and any(override.startswith("grid=") for override in overrides):
        overrides = _with_grid(overrides, folders)
        flags = list(dict.fromkeys([*flags, "--multirun"]))
    if sweeping := "--multirun" in flags:
        if command != "train":
            raise DefcvrError(
                f"Only `defcvr train` takes -m. Run `defcvr {command}` once per setting."
            )
        if not any(override.startswith("hydra.sweep.dir=") for override in overrides):
            overrides = [re.sub(r"^hydra\.run\.dir=", "hydra.sweep.dir=", o) for o in overrides]
    if any(map(OUTPUT_SUBDIR.match, overrides)) and _NO_SUBDIR not in overrides[-1:]:
        overrides.append(_NO_SUBDIR)  # Hydra heeds the last, and `configs.subdir` the first.
    return [*flags, *(_quoted(override, sweeping) for override in overrides)]


def linked_folders(arguments: list[str]) -> list[Path]:
    """The run or sweep folder, if it is named by a symbolic link."""
    found = (re.fullmatch(r"hydra\.(?:run|sweep)\.dir=(['\"])(.+)\1", a) for a in arguments)
    named = [Path(match[2]) for match in found if match]
    return [step for path in named for step in (path, *path.parents) if step.is_symlink()]


def config_folders(arguments: list[str]) -> list[Path]:
    flagged = [at for at, flag in enumerate(arguments[:-1]) if flag in ("-cd", "--config-dir")]
    return [Path(arguments[at + 1]).resolve() for at in flagged]


def _with_grid(overrides: list[str], folders: list[Path]) -> list[str]:
    """Puts a grid's axes where `grid=` stood. A setting that the line gives itself wins."""
    given = {override.partition("=")[0] for override in overrides}
    result = []
    for override in overrides:
        if override.startswith("grid="):
            axes = presets.read("grid", override.removeprefix("grid="), folders).items()
            result += [f"{k}={','.join(map(str, values))}" for k, values in axes if k not in given]
        else:
            result.append(override)
    return result


def _quoted(override: str, sweeping: bool) -> str:
    """Paths and column names are text, whatever characters they hold and however they look."""
    key, equals, value = override.partition("=")
    name = key.lstrip("+")
    if _OPEN.fullmatch(name) and equals:
        key = f"++{name}"
    if name in _LISTS:
        lists = re.split(r"(?<=\]),(?=\[)", value) if sweeping else [value]
        inner = (text[1:-1] if text[:1] + text[-1:] == "[]" else text for text in lists)
        return f"{key}=" + ",".join(f"[{_items(text)}]" for text in inner)
    if (
        not _TEXT.fullmatch(name)
        or value in ("", "null")
        or value.startswith(("choice(", "range("))
    ):
        return key + equals + value
    if sweeping and not name.startswith("hydra.") and not os.path.exists(value):
        return f"{key}={_items(value)}"
    return f"{key}={_quote(value)}"


def _items(text: str) -> str:
    return ",".join(_quote(item.strip()) for item in _ITEM.findall(text))


def _quote(text: str) -> str:
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        return text
    # Within quotes, Hydra reads backslashes as escapes only where they precede a quote.
    escaped = re.sub(r"(\\*)('|$)", lambda m: m[1] * 2 + ("\\'" if m[2] else ""), text)
    return f"'{escaped}'"
