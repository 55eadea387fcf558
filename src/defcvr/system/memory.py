"""Refusing work that cannot fit in memory, and giving back what is not needed."""

import mmap
from pathlib import Path
from typing import Any

import psutil

from defcvr.errors import DefcvrError

_CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")


def available_memory() -> int:
    """Bytes that this process can still take, within its container's limit if it has one."""
    free = psutil.virtual_memory().available
    limit = _CGROUP_LIMIT.read_text().strip() if _CGROUP_LIMIT.exists() else ""
    return min(free, int(limit) - psutil.Process().memory_info().rss) if limit.isdigit() else free


def require_memory(needed: float, what: str, remedy: str) -> None:
    if needed > (free := available_memory()):
        raise DefcvrError(
            f"{what} needs about {needed / 1e9:,.1f} GB of memory, and {free / 1e9:,.1f} GB is "
            f"free. {remedy}"
        )


def is_mapped(block: Any) -> bool:
    """Whether a buffer or an array maps a file."""
    return isinstance(_owner(block), mmap.mmap)


def release_pages(block: Any) -> None:
    """Gives back the memory of a buffer or array that maps a file, until it is next read."""
    if is_mapped(block) and hasattr(mmap, "MADV_DONTNEED"):
        _owner(block).madvise(mmap.MADV_DONTNEED)


def _owner(block: Any) -> Any:
    while hasattr(block, "base"):
        block = block.base
    return block.obj if isinstance(block, memoryview) else block
