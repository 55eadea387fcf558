"""How many cores there are to use, and how many threads the libraries may start."""

import math
import os
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache, partial
from typing import Any, TypeVar

import psutil

from defcvr.errors import DefcvrError
from defcvr.system.cgroups import cpu_quota

Result = TypeVar("Result")
_lock, _limit, _holders = threading.Lock(), ExitStack(), 0
_workers = ContextVar("workers", default=1)
"""Among how many threads of a `thread_pool` this one shares the cores."""
_overlaps = ContextVar("overlaps", default=True)


def cores() -> int:
    """Those that the process may run on, within its container's quota if it has one."""
    process = psutil.Process()
    allowed = len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else os.cpu_count()
    return math.ceil(min(allowed or 1, cpu_quota()))


def thread_count() -> int:
    """One for each core. As with torch and LightGBM, OMP_NUM_THREADS is a limit."""
    limit = os.environ.get("OMP_NUM_THREADS", "")
    count = min(cores(), int(limit) if limit.isdigit() and int(limit) else cores())
    return max(count // _workers.get(), 1)


@contextmanager
def thread_pool(workers: int) -> Iterator[ThreadPoolExecutor]:
    """Threads that each have their share of `thread_count`. An error does not wait for them.

    BLAS has one thread meanwhile, however many they are, so that it always rounds alike.
    """
    pool = ThreadPoolExecutor(workers, initializer=_workers.set, initargs=(workers,))
    try:
        with one_blas_thread():
            yield pool
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def meanwhile(work: Callable[..., Result], *arguments: Any) -> Callable[[], Result]:
    """Starts the work on another core, if there is one. Call what is returned for its result.

    It pays for work in large arrays, during which NumPy lets other threads run.
    """
    if thread_count() == 1 or not _overlaps.get():
        return cache(partial(work, *arguments))
    future: Future[Result] = Future()

    def run() -> None:
        try:
            future.set_result(work(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()  # A pool's thread would hold up Ctrl-C.
    return future.result


@contextmanager
def overlapping(allowed: bool) -> Iterator[None]:
    """Unless `allowed`, `meanwhile` does its work only when asked, so no two steps hold memory."""
    token = _overlaps.set(allowed)
    try:
        yield
    finally:
        _overlaps.reset(token)


def lightgbm_threads(wanted: int) -> int:
    """Imports LightGBM, and gives the `num_threads` that is safe for it, up to `wanted`."""
    try:
        import lightgbm  # noqa: F401
    except OSError as error:  # Its wheels link to OpenMP, but do not bring it.
        raise DefcvrError(
            f"LightGBM cannot be loaded: {str(error)[:200]}. It needs the OpenMP library. On "
            "macOS run `brew install libomp`, and on Debian `apt install libgomp1`. On Windows, "
            "install the Visual C++ Redistributable."
        ) from error
    return 1 if avoid_openmp_clash() else min(wanted, cores())


def avoid_openmp_clash() -> bool:
    """Holds torch to one thread if LightGBM must be held to one too, and says whether it must.

    On macOS each loads a libomp of its own. Once a process has both, a thread that either starts
    can crash it (pytorch/pytorch#191933 and #121101). So call this after importing either.
    """
    clash = sys.platform == "darwin" and "torch" in sys.modules and "lightgbm" in sys.modules
    if clash:
        sys.modules["torch"].set_num_threads(1)
    return clash


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """For many small matrices, on which the threads of NumPy and SciPy only wait for each other.

    The limit is the whole process's, so the last of several threads to leave lifts it.
    """
    global _holders
    with _lock:
        if not _holders:
            _limit.enter_context(_libraries().limit(limits=1, user_api="blas"))
        _holders += 1
    try:
        yield
    finally:
        with _lock:
            _holders -= 1
            if not _holders:
                _limit.close()


@cache
def _libraries() -> Any:
    import scipy.linalg  # noqa: F401 - the controller knows only what has been loaded
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()
