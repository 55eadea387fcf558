"""Where files lie: on this machine, or in S3 or Google Cloud Storage through Arrow."""

import glob
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path, PurePath, PurePosixPath
from typing import Any
from urllib.parse import urlencode

import pyarrow as pa

from defcvr.data.io.urls import CREDENTIALS, Url
from defcvr.errors import DefcvrError

_GOOGLE_OPTIONS = {"scheme": "https", "retry_limit_seconds": "30"}
"""Arrow would read public buckets over plain HTTP, and retry a failure for 15 minutes."""


@dataclass(frozen=True)
class File:
    """One file of a store, and what messages call it."""

    path: PurePath
    label: str
    size: int
    open: Callable[[], pa.NativeFile]
    modified: int = 0

    @property
    def suffix(self) -> str:
        return self.path.suffix.lower()


@contextmanager
def reading(label: str, *errors: type[Exception], remedy: str = "") -> Iterator[None]:
    """Gives a short message for a failure of Arrow or the system, or one of the `errors`."""
    try:
        yield
    except (pa.ArrowException, OSError, *errors) as error:
        # A server's own answer, in XML, may quote the signed request.
        message = re.split(r"<\?xml|<Error", str(error))[0]
        cause = " ".join(message.split())[:300].rstrip(".: ")
        raise DefcvrError(f"{label} cannot be read: {cause}. {remedy}".strip()) from None


def fixed_part(pattern: PurePath) -> PurePath:
    """The steps before the first wildcard."""
    ups = (pattern, *pattern.parents)  # The anchor of a long path on Windows is `\\?\C:\`.
    return next(up for up in ups if not re.search(r"[*?[]", str(up).removeprefix(up.anchor)))


class Store(ABC):
    @abstractmethod
    def label(self, path: PurePath) -> str: ...

    @abstractmethod
    def file(self, path: PurePath) -> File | None: ...

    @abstractmethod
    def is_folder(self, path: PurePath) -> bool: ...

    @abstractmethod
    def within(self, folder: PurePath) -> list[File]:
        """The files at any depth."""

    @abstractmethod
    def matches(self, pattern: PurePath) -> list[File]:
        """The files that a glob matches."""

    @abstractmethod
    def enclosing(self, folder: PurePath) -> list[PurePath]:
        """The folder, and those that it really lies in."""

    @abstractmethod
    def stamp(self, files: Sequence[File]) -> str:
        """Text that changes whenever one of the files does."""


class LocalStore(Store):
    def label(self, path: PurePath) -> str:
        return str(path)

    def file(self, path: PurePath) -> File | None:
        if not Path(path).is_file():
            return None
        opened = partial(pa.OSFile, os.path.abspath(path))  # An executor works in another folder.
        return File(path, str(path), Path(path).stat().st_size, opened)

    def is_folder(self, path: PurePath) -> bool:
        return Path(path).is_dir()

    def within(self, folder: PurePath) -> list[File]:
        return [*filter(None, map(self.file, Path(folder).rglob("*")))]

    def matches(self, pattern: PurePath) -> list[File]:
        paths = map(Path, glob.glob(str(pattern), recursive=True))
        return [*filter(None, map(self.file, paths))]

    def enclosing(self, folder: PurePath) -> list[PurePath]:
        real = Path(folder).resolve()
        return [real, *real.parents]

    def stamp(self, files: Sequence[File]) -> str:
        states = ((Path(file.path).resolve(), Path(file.path).stat()) for file in files)
        return "".join(f"{p} {s.st_size} {s.st_mtime_ns} {s.st_ctime_ns}\n" for p, s in states)


def file_system(address: str) -> Any:
    from pyarrow import fs

    return fs.FileSystem.from_uri(address)[0]


class RemoteStore(Store):
    """One bucket. Arrow finds the credentials, as the cloud's own tools do."""

    def __init__(self, url: Url) -> None:
        self.url, bucket = url, PurePosixPath(url.path.partition("/")[0])
        defaults = _GOOGLE_OPTIONS if url.scheme == "gs" else {}
        query = urlencode(defaults | url.options)
        address = f"{url.scheme}://{'anonymous@' * url.anonymous}{bucket}?{query}".rstrip("?")
        with self._asking(bucket):
            self.system = file_system(address)

    def _asking(self, path: PurePath) -> AbstractContextManager[None]:
        remedy = f"Check the URL and the credentials: {CREDENTIALS[self.url.scheme]}."
        return reading(self.label(path), remedy=remedy)

    def _info(self, path: PurePath) -> Any:
        with self._asking(path):
            return self.system.get_file_info(str(path))

    def _file(self, info: Any) -> File:
        path, opener = PurePosixPath(info.path), partial(self.system.open_input_file, info.path)
        return File(path, self.label(path), info.size, opener, info.mtime_ns or 0)

    def label(self, path: PurePath) -> str:
        return f"{self.url.scheme}://{path}"

    def file(self, path: PurePath) -> File | None:
        return self._file(info) if (info := self._info(path)).is_file else None

    def is_folder(self, path: PurePath) -> bool:
        from pyarrow import fs

        return bool(self._info(path).type == fs.FileType.Directory)

    def within(self, folder: PurePath) -> list[File]:
        from pyarrow import fs

        selector = fs.FileSelector(str(folder), allow_not_found=True, recursive=True)
        with self._asking(folder):
            infos = self.system.get_file_info(selector)
        return [self._file(info) for info in infos if info.is_file]

    def matches(self, pattern: PurePath) -> list[File]:
        files = self.within(fixed_part(pattern))
        return [file for file in files if _matches(file.path.parts, pattern.parts)]

    def enclosing(self, folder: PurePath) -> list[PurePath]:
        return [folder, *list(folder.parents)[:-1]]

    def stamp(self, files: Sequence[File]) -> str:
        """S3's times are whole seconds, so the newest files may have changed within theirs."""
        newest, lines = max(file.modified for file in files), []
        for file in files:
            lines.append(f"{file.label} {file.size} {file.modified}\n")
            if self.url.scheme == "s3" and file.modified == newest:
                with self._asking(file.path), file.open() as opened:
                    tags = {name.lower(): tag for name, tag in opened.metadata().items()}
                lines.append(f"{tags.get('etag')!r}\n")
        return "".join(lines)


def _matches(steps: Sequence[str], pattern: Sequence[str]) -> bool:
    """As `glob` does: `**` stands for any folders, and no wildcard for a leading dot."""
    if not (steps and pattern):
        return not (steps or pattern)
    if steps[0].startswith(".") and not pattern[0].startswith("."):
        return pattern[0] == "**" and _matches(steps, pattern[1:])
    if pattern[0] == "**" and (_matches(steps, pattern[1:]) or _matches(steps[1:], pattern)):
        return True
    return fnmatchcase(steps[0], pattern[0]) and _matches(steps[1:], pattern[1:])
