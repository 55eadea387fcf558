"""The limits that Linux's control groups set, as in a container or a job of SLURM.

A process is bound by its own group and by every group above it. The files are described in the
kernel's admin guide, under cgroup-v1 and cgroup-v2.
"""

import math
from collections.abc import Iterator
from functools import cache
from pathlib import Path, PurePosixPath

_PROCESS = Path("/proc/self")


def memory_room() -> float:
    """The bytes left below the tightest limit. Cached pages of files give way, so count as free."""
    room = math.inf
    for group in _groups("memory"):
        limit = _text(group / "memory.max") or _text(group / "memory.limit_in_bytes")
        if limit.isdigit():
            held = dict(map(str.split, _text(group / "memory.stat").splitlines()))
            kinds = ("anon", "shmem") if "anon" in held else ("total_rss", "total_shmem")
            room = min(room, int(limit) - sum(int(held.get(kind, 0)) for kind in kinds))
    return max(room, 0)


def cpu_quota() -> float:
    """How many cores' worth of time the process may use."""
    cores = math.inf
    for group in _groups("cpu"):
        version_1 = (_text(group / f"cpu.cfs_{name}_us") for name in ("quota", "period"))
        quota, period = _text(group / "cpu.max").split() or version_1
        if quota.isdigit():  # No limit is written `max`, or -1.
            cores = min(cores, int(quota) / int(period))
    return cores


@cache
def _groups(controller: str) -> list[Path]:
    """The folders of the process's group and of those above it, as far as they are mounted."""
    folders = []
    for line in _text(_PROCESS / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        is_version_1 = controller in controllers.split(",")
        if is_version_1 or not controllers:
            own = PurePosixPath(path)
            for top, folder in _mounts(controller if is_version_1 else None):
                visible = (group for group in (own, *own.parents) if group.is_relative_to(top))
                folders += [folder / group.relative_to(top) for group in visible]
    return folders


def _mounts(controller: str | None) -> Iterator[tuple[str, Path]]:
    """Each mounted group and its folder: of a controller in version 1, or with None, version 2."""
    for line in _text(_PROCESS / "mountinfo").splitlines():
        place, _, system = line.partition(" - ")
        kind, *_, options = system.split()
        is_version_1 = kind == "cgroup" and controller in options.split(",")
        if is_version_1 or (kind == "cgroup2" and controller is None):
            top, folder = place.split()[3:5]
            yield top, Path(folder)


def _text(path: Path) -> str:
    """Empty where the system has no such file."""
    try:
        return path.read_text("utf-8", "surrogateescape").strip()
    except OSError:
        return ""
