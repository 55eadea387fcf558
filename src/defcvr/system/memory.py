"""Refusing work that cannot fit in memory, and giving back what is not needed."""

import mmap
from typing import Any

import psutil

from defcvr.errors import DefcvrError
from defcvr.system.cgroups import memory_room


def available_memory() -> int:
    """Bytes that this process can still take, within the limits of its container or job."""
    return int(min(psutil.virtual_memory().available, memory_room()))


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
