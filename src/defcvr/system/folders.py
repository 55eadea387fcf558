"""The folder that a command writes into, where it replaces only what it made before."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Self

from defcvr.errors import DefcvrError
from defcvr.system import signals, signatures
from defcvr.system.files import atomic, link_target, write_text

_STATE = ".defcvr"
"""Holds a manifest for each command that wrote here, the locks, and files not yet in place."""
_EXCLUSIVE = ("train", "sweep", "compare")
"""These never share a folder: a report would take one's records for another's."""


class OutputFolder:
    """One command's files in a folder that may also hold the user's, and other commands'.

    The command's manifest lists each file that it wrote with its SHA-256, so a file that was edited
    or replaced since counts as the user's. Entering the context locks the folder.

    Args:
        names: Files that the command will write, so that a clash is refused before any work.
        inputs: Files that are kept even if the command made them.
    """

    def __init__(
        self, path: str | Path, command: str, names: Iterable[str] = (), inputs: Iterable[Path] = ()
    ) -> None:
        self.path, self.command = Path(path).expanduser(), command
        self._names, self._inputs = list(names), list(inputs)
        self._state = self.path / _STATE
        self._manifest = self._state / f"{command}.json"

    def __enter__(self) -> Self:
        from filelock import FileLock, Timeout

        link_target(self._state).mkdir(parents=True, exist_ok=True)
        # A report may be made of a sweep that is still running. It is short, so another waits.
        lock, timeout = ("report.lock", -1) if self.command == "report" else ("run.lock", 0)
        with ExitStack() as stack:
            stack.callback(self._remove_empty_state)
            try:
                stack.enter_context(FileLock(self._state / lock, timeout=timeout))
            except Timeout:
                raise DefcvrError(
                    f"Another run is writing to {self.path}. Wait for it, or choose another folder."
                ) from None
            stack.callback(self._remove_unused_lock, self._state / lock)
            self.check()
            self._release = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._release.close()

    def _remove_unused_lock(self, lock: Path) -> None:
        """A command that wrote nothing leaves no trace."""
        with suppress(OSError):
            if os.listdir(self._state) == [lock.name]:
                lock.unlink()

    def _remove_empty_state(self) -> None:
        """On Windows the lock's file cannot go while it is held, and its release removes it."""
        with suppress(OSError):
            self._state.rmdir()

    def check(self, *more: str) -> None:
        """Refuses if writing the command's files, and `more`, would destroy anything."""
        if self._is_empty():
            return
        names, manifests = [*self._names, *more], self._manifests()
        own = manifests.pop(self.command, None)
        for other, files in manifests.items():
            exclusive = other in _EXCLUSIVE and self.command in _EXCLUSIVE
            for name in files:
                if (exclusive or name in names) and (self.path / name).exists():
                    raise DefcvrError(
                        f"{self.path / name} belongs to the results of `{_as_typed(other)}`, which "
                        "are kept. Choose another folder, or remove them."
                    )
        for name in names:
            path = self.path / name
            if (parent := path.parent).is_file():
                raise DefcvrError(f"{parent} is in the way. Move it, or choose another folder.")
            if path.exists() and self._is_input(path):
                raise DefcvrError(f"{path} is an input, and is kept. Choose another folder.")
            if path.exists() and not self._is_own(name, own):
                raise DefcvrError(
                    f"{path} would be replaced, but `{_as_typed(self.command)}` did not write it, "
                    "or it has changed since. Move it, or choose another folder."
                )
            if path.exists():
                _require_closed(path)

    @contextmanager
    def replacing(self, last: str | None = None) -> Iterator[Path]:
        """An empty folder, whose files replace the command's earlier ones if the block succeeds.

        Args:
            last: The file that marks the folder as finished. It goes first, and comes back last.
        """
        staged = self._state / f"{self.command}.partial"
        shutil.rmtree(staged, ignore_errors=True)  # What a killed run left.
        staged.mkdir()
        try:
            yield staged
            self._publish(staged, last)
        finally:
            shutil.rmtree(staged, ignore_errors=True)

    def _publish(self, staged: Path, last: str | None) -> None:
        new = {name: _sha256(staged / name) for name in _files_below(staged)}
        listing = json.dumps({"format": 1, "files": new})
        if self._is_empty():  # A short cut for a sweep's jobs, which are many and quick.
            with signals.deferred():
                write_text(self._manifest, listing)
                for name in sorted({n.partition("/")[0] for n in new}, key=lambda n: n == last):
                    shutil.move(staged / name, self.path / name)
            return
        self.check(*new)
        manifest = self._manifests().get(self.command)
        known = {*new, *(manifest or signatures.file_names(self.command))}
        old = [n for n in known if self._is_own(n, manifest) and not self._is_input(self.path / n)]
        for name in old:
            _require_closed(self.path / name)
        with signals.deferred(), ExitStack() as renames:
            # All that needs room on the disk comes before anything is removed. The stack then
            # renames in reverse order, so a kill leaves files of one run only, and all listed.
            for name in sorted(new, key=lambda name: name != last):
                shutil.move(staged / name, renames.enter_context(atomic(self.path / name)))
            renames.enter_context(atomic(self._manifest)).write_text(listing, encoding="utf-8")
            for name in sorted(old, key=lambda name: name != last):
                link_target(self.path / name).unlink()
                if "/" in name:
                    with suppress(OSError):  # The subfolder holds other files.
                        (self.path / name).parent.rmdir()

    def _is_empty(self) -> bool:
        return not self.path.exists() or {*os.listdir(self.path)} <= {_STATE}

    def _manifests(self) -> dict[str, dict[str, str]]:
        """By command, each file's checksum."""
        manifests = {}
        for path in self._state.glob("[!.]*.json"):
            with suppress(ValueError, KeyError, TypeError):  # A damaged one vouches for nothing.
                manifests[path.stem] = dict(json.loads(path.read_bytes())["files"])
        return manifests

    def _is_own(self, name: str, manifest: dict[str, str] | None) -> bool:
        """Whether the command wrote this file, and nobody has changed it since."""
        if not (self.path / name).is_file():
            return False
        if manifest is None:
            return signatures.made_by(self.command, self.path, name)
        return name in manifest and manifest[name] == _sha256(self.path / name)

    def _is_input(self, path: Path) -> bool:
        return any(each.exists() and path.samefile(each) for each in self._inputs)


@contextmanager
def replacing(folder: str | Path, command: str, inputs: Iterable[Path] = ()) -> Iterator[Path]:
    """`OutputFolder.replacing`, for results that are already at hand."""
    with OutputFolder(folder, command, inputs=inputs) as output, output.replacing() as staged:
        yield staged


def _require_closed(path: Path) -> None:
    """Windows neither removes nor renames an open file. Elsewhere this rename does nothing."""
    try:
        path.rename(path)
    except PermissionError:
        raise DefcvrError(f"{path} is open in another program. Close it, and try again.") from None


def _files_below(folder: Path) -> Iterator[str]:
    for parent, children, names in os.walk(folder):
        children[:] = [child for child in children if child != _STATE]
        yield from (Path(parent, name).relative_to(folder).as_posix() for name in names)


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _as_typed(command: str) -> str:
    return "defcvr train -m" if command == "sweep" else f"defcvr {command}"
