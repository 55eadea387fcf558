"""Windows' rules for files, imitated on Linux. `-o usefixtures=windows_rules` sets them for all."""

import errno
import os
import re
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from filelock import FileLock

needs_posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX processes")
_FORBIDDEN = re.compile(r'[<>:"|?*\\\x00-\x1f]|[. ]$|^(con|prn|aux|nul|com\d|lpt\d)(\.|$)', re.I)


def _in_use():
    """The files that this process has open or mapped."""
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        yield os.fsdecode(line.split(None, 5)[-1])
    for number in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            if os.path.isfile(link := f"/proc/self/fd/{number}"):
                yield os.readlink(link)


def _guarded(function):
    """Refuses to rename, replace or remove a file in use, or a folder that holds one."""

    def guarded(*paths, **options):
        folder = options.get("dir_fd")
        for path in paths:
            parent, name = os.path.split(os.fspath(path))
            parent = os.path.realpath(parent if folder is None else f"/proc/self/fd/{folder}")
            place = os.path.join(parent, name)
            if any(f"{file}/".startswith(f"{place}/") for file in _in_use()):
                raise PermissionError(errno.EACCES, "The file is in use", str(path))
        if len(paths) == 2:
            if _FORBIDDEN.search(name) and not os.path.lexists(paths[1]):
                raise OSError(errno.EINVAL, "Windows forbids this name", str(paths[1]))
            replaces = os.path.lexists(paths[1]) and paths[0] != paths[1]
            if replaces and (function.__name__ == "rename" or os.path.isdir(paths[1])):
                raise FileExistsError(errno.EEXIST, "Windows replaces no such file", str(paths[1]))
        return function(*paths, **options)

    return guarded


def _release_and_remove(lock, force=False, release=FileLock.release):
    """As the library does on Windows. The cache's locks stay, for processes that race on them."""
    was_held = lock.is_locked
    release(lock, force)
    if was_held and lock.lock_file.endswith(".lock"):
        Path(lock.lock_file).unlink(missing_ok=True)


@pytest.fixture
def windows_rules(monkeypatch):
    if sys.platform == "linux":
        for name in ("rename", "replace", "unlink", "remove"):
            monkeypatch.setattr(os, name, _guarded(getattr(os, name)))
        monkeypatch.setattr(FileLock, "release", _release_and_remove)
    elif sys.platform != "win32":
        pytest.skip("the imitation reads Linux's /proc")


@pytest.fixture
def posix_files(request):
    if sys.platform == "win32" or "windows_rules" in request.fixturenames:
        pytest.skip("Windows forbids these names, or removing a mapped file")
