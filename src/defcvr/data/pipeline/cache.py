"""Holds what was read from a log: in memory, or memory-mapped from the cache on disk."""

import hashlib
import json
import mmap
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike

from defcvr.errors import DefcvrError
from defcvr.system.files import SCRATCH, cache_folder
from defcvr.system.memory import release_pages

_FORMAT = 8
"""Raise this whenever the same files and settings come to be read or encoded differently."""
_SIZES = "sizes.json"
"""Each block's length. The file is empty until the entry is finished."""
_DIGEST = re.compile("[0-9a-f]{32}")


class CacheEntry:
    """Named blocks of bytes, each written once. They are files if there is a `folder`."""

    def __init__(self, folder: Path | None = None) -> None:
        self._folder = folder
        self._blocks: dict[str, Any] = {}

    @contextmanager
    def _writing(self, name: str) -> Iterator[Any]:
        if self._folder is None:
            sink = pa.BufferOutputStream()
            yield sink
            self._blocks[name] = sink.getvalue()
            return
        with (self._folder / name).open("wb") as sink:
            yield sink
            sink.flush()
            os.fsync(sink.fileno())
        self._map(self._folder / name)

    def _map(self, path: Path) -> None:
        # A mapping outlives its file, so an eviction by another process does no harm.
        with path.open("rb") as file:
            self._blocks[path.name] = (
                mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
                if path.stat().st_size
                else bytearray()
            )

    def release(self) -> None:
        """Gives back the memory behind the mapped files; they are read again when next used."""
        for block in self._blocks.values():
            release_pages(block)
        pa.default_memory_pool().release_unused()

    def put_table(self, name: str, batches: Iterable[pa.RecordBatch | pa.Table]) -> None:
        """Stores one batch or more."""
        batches = iter(batches)
        first = next(batches)
        with self._writing(name) as sink, pa.ipc.new_stream(sink, first.schema) as writer:
            writer.write(first)
            for batch in batches:
                writer.write(batch)

    def table(self, name: str) -> pa.Table:
        return pa.ipc.open_stream(pa.py_buffer(self._blocks[name])).read_all()

    def put_array(self, name: str, pieces: Iterable[np.ndarray]) -> None:
        with self._writing(name) as sink:
            for piece in pieces:
                sink.write(np.ascontiguousarray(piece).ravel().view(np.uint8))

    def array(self, name: str, dtype: DTypeLike) -> np.ndarray:
        return np.frombuffer(self._blocks[name], dtype)

    def put_json(self, name: str, value: Any) -> None:
        with self._writing(name) as sink:
            sink.write(json.dumps(value).encode())

    def json(self, name: str) -> Any:
        return json.loads(bytes(self._blocks[name]))

    @classmethod
    def open(cls, folder: Path) -> "CacheEntry | None":
        """The entry stored in `folder`; None unless all of it is there."""
        entry = cls(folder)
        with suppress(OSError, ValueError):
            sizes = json.loads((folder / _SIZES).read_bytes())
            for name in sizes:
                entry._map(folder / name)
            if sizes == entry._sizes():
                return entry
        return None

    def _sizes(self) -> dict[str, int]:
        return {name: len(block) for name, block in self._blocks.items()}


def cached(key: tuple[Any, ...] | None, fill: Callable[[CacheEntry], None]) -> CacheEntry:
    """The entry that the `repr` of `key` names, filled first if need be; with None, in memory."""
    if key is None:
        fill(fresh := CacheEntry())
        return fresh
    root = cache_folder() / "logs"
    folder = root / hashlib.sha256(repr((_FORMAT, key)).encode()).hexdigest()[:32]
    try:
        with _lock(folder):
            if (entry := CacheEntry.open(folder)) is None:
                _evict(root, folder)
                entry = _filled(folder, fill)
                _evict(root, folder)
            os.utime(folder)
    except OSError as error:
        raise DefcvrError(
            f"The cache in {root} cannot be written: {error.strerror or error}. Make room there, "
            "point DEFCVR_CACHE at another folder, or set dataset.cache=false to work in memory."
        ) from None
    return entry


def _filled(folder: Path, fill: Callable[[CacheEntry], None]) -> CacheEntry:
    """Written in its final place, since Windows renames no folder that holds a mapped file."""
    _remove(folder)
    if folder.exists():  # A damaged or unfinished entry, which on Windows is still mapped.
        return cached(None, fill)
    folder.mkdir()
    entry = CacheEntry(folder)
    try:
        (folder / _SIZES).touch()
        fill(entry)
        entry.put_json(_SIZES, entry._sizes())
    except BaseException:
        entry._blocks.clear()
        _remove(folder)
        raise
    return entry


def _lock(folder: Path, timeout: float = -1) -> Any:
    """Entries share 256 locks, so that lock files need no removing. Scratch names end the same."""
    from filelock import FileLock

    locks = folder.parent / "locks"
    locks.mkdir(parents=True, exist_ok=True)
    return FileLock(locks / folder.name[-2:], timeout=timeout)


def _is_entry(path: Path) -> bool:
    """Whether `cached` made all that is there. The cache's folder may hold other things."""
    if path.is_symlink():
        return False
    if scratch := SCRATCH.fullmatch(path.name):
        return bool(_DIGEST.fullmatch(scratch[2]))
    if not _DIGEST.fullmatch(path.name):
        return False
    if _is_unfinished(path):
        return True
    try:
        return {*os.listdir(path)} <= {_SIZES, *json.loads((path / _SIZES).read_bytes())}
    except (ValueError, TypeError):
        return False


def _is_unfinished(entry: Path) -> bool:
    return bool(SCRATCH.fullmatch(entry.name)) or not (entry / _SIZES).stat().st_size


def _remove(folder: Path) -> None:
    """Under a scratch name, by which the next eviction knows it if this one is cut short.

    Windows refuses that name while any process maps the entry, which then stays whole.
    """
    with suppress(OSError):
        if not SCRATCH.fullmatch(folder.name):
            folder = folder.rename(folder.with_name(f".previous-{os.getpid()}-{folder.name}"))
        shutil.rmtree(folder)


def _evict(root: Path, held: Path) -> None:
    """Removes what killed runs left, and the entries used longest ago that exceed the limit."""
    setting = os.environ.get("DEFCVR_CACHE_GB") or "20"
    try:
        room = float(setting) * 2**30
    except ValueError:
        raise DefcvrError(f"DEFCVR_CACHE_GB={setting} is not a number of gigabytes.") from None
    entries = []
    for folder in root.iterdir():
        with suppress(OSError):  # Another process is removing it.
            if _is_entry(folder):
                size = sum(file.stat().st_size for file in folder.iterdir())
                used = folder.stat().st_mtime
                entries.append((folder == held, used, size, folder, _is_unfinished(folder)))
    for is_held, _, size, folder, unfinished in sorted(entries, reverse=True):
        room -= 0 if unfinished else size
        if is_held or not (unfinished or room < 0):
            continue
        if folder.name[-2:] == held.name[-2:]:
            _remove(folder)
        else:
            with suppress(TimeoutError), _lock(folder, timeout=0):
                _remove(folder)
