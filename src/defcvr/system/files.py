"""Writes that either finish or leave no trace."""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
from platformdirs import user_cache_dir

from defcvr.errors import DefcvrError
from defcvr.system import signals

SCRATCH = re.compile(r"\.(?:partial|previous)-(?P<pid>[0-9]+)-(?P<name>.+)")
"""The names that `atomic` works under, with the writer's process id and the final name."""


def link_target(path: Path) -> Path:
    """Where `path` leads through any symbolic links, whether or not something is there yet."""
    return Path(os.path.realpath(path))


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """A scratch path that becomes `path` if the block succeeds, and is removed if it fails.

    The block may make a file or a folder there. The scratch name ends like `path`, for writers
    that choose a format by the extension. A symbolic link stays, and its target is replaced.
    """
    target, name = path, path.name
    if path.is_symlink() or not path.parent.is_dir():
        target = link_target(path)
        target.parent.mkdir(parents=True, exist_ok=True)
    if target.exists() and not target.is_file():
        if not target.is_dir():
            raise DefcvrError(f"{path} is not an ordinary file, and is kept. Name another.")
        if target.samefile(os.curdir):
            raise DefcvrError(f"{path} is the working folder, and is kept. Name one within it.")
    _remove_abandoned(target.parent, name)
    scratch = target.with_name(f".partial-{os.getpid()}-{name}")
    try:
        yield scratch
        if scratch.is_dir() and target.is_dir():
            _replace_folder(target, scratch, target.with_name(f".previous-{os.getpid()}-{name}"))
        else:
            scratch.replace(target)
    except BaseException:
        _remove(scratch)
        raise


def _replace_folder(target: Path, scratch: Path, previous: Path) -> None:
    """A rename cannot replace a folder that has contents, so the old one steps aside first."""
    with signals.deferred():
        target.rename(previous)
        try:
            scratch.rename(target)
        except OSError:
            previous.rename(target)
            raise
        _remove(previous)


def _remove_abandoned(folder: Path, name: str) -> None:
    """Removes what killed processes left of their attempts to write `name`."""
    for entry in os.listdir(folder):
        if (found := SCRATCH.fullmatch(entry)) and found["name"] == name:
            writer = int(found["pid"])
            if writer == os.getpid() or not psutil.pid_exists(writer):
                with suppress(FileNotFoundError):
                    _remove(folder / entry)


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as scratch:
        scratch.write_text(text, encoding="utf-8", newline="")  # The same bytes on every system.


def write_texts(folder: Path, texts: Mapping[str, str]) -> None:
    for name, text in texts.items():
        write_text(folder / name, text)


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, allow_nan=False) + "\n")


def fingerprint(*values: Any) -> str:
    """A short name for settings, the same in every process. Their `repr` must be stable."""
    return hashlib.sha256(repr(values).encode()).hexdigest()[:16]


def cache_folder() -> Path:
    """Where downloads and encoded logs are kept: `$DEFCVR_CACHE`, else the user's cache."""
    return Path(os.environ.get("DEFCVR_CACHE") or user_cache_dir("defcvr"))


def data_folder(name: str) -> Path:
    """Where a named data set is looked for when `dataset.path` is not given."""
    return Path(os.environ.get("DEFCVR_DATA") or cache_folder()) / name
