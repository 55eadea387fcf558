"""Writes that either finish or leave no trace."""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
from platformdirs import user_cache_dir

_SCRATCH = re.compile(r"\.(?:partial|previous)-([0-9]+)-(.+)")


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """A scratch path that becomes `path` if the block succeeds, and is removed if it fails.

    The block may make a file or a folder there. The scratch name ends like `path`, for writers
    that choose a format by the extension.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".partial-{os.getpid()}-{path.name}")
    previous = path.with_name(f".previous-{os.getpid()}-{path.name}")
    _remove(scratch)
    _remove_abandoned(path)
    try:
        yield scratch
        if scratch.is_dir() and path.is_dir():
            path.rename(previous)  # A rename cannot replace a folder that has contents.
        scratch.replace(path)
        _remove(previous)
    finally:
        _remove(scratch)


def _remove_abandoned(path: Path) -> None:
    """Removes what killed processes left of their attempts to write `path`."""
    for name in os.listdir(path.parent):
        found = _SCRATCH.fullmatch(name)
        if found and found[2] == path.name and not psutil.pid_exists(int(found[1])):
            with suppress(FileNotFoundError):
                _remove(path.with_name(name))


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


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
