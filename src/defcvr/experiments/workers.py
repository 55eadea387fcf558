"""Running stacks on all cores. The parent process never imports torch."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from typing import Any

import psutil

from defcvr.config.trainer import TrainerConfig
from defcvr.errors import DefcvrError
from defcvr.experiments.jobs import Job, Search
from defcvr.system.memory import available_memory

Stack = Search | list[Job]
_WORKER_BYTES = 2.5e9
_FORKING = sys.platform == "linux"


def warm_up() -> None:
    """Starts importing Lightning now, once for all workers, while the parent reads configs."""
    if _FORKING:
        from multiprocessing import forkserver, resource_tracker

        forkserver.set_forkserver_preload(["defcvr.experiments.preload"])
        resource_tracker.ensure_running()  # Starting it would undo the mask.
        # The server inherits the mask, so Ctrl-C during its imports prints no traceback.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
        try:
            forkserver.ensure_running()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def run_stack(stack: Stack) -> str | None:
    """Returns why the method does not apply, for a study's stack that was refused."""
    from defcvr.experiments import running

    if isinstance(stack, Search):
        return running.run_search(stack)
    running.run_jobs(stack)
    return None


def cores() -> int:
    process = psutil.Process()
    return len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else os.cpu_count() or 1


def run_stacks(
    stacks: Sequence[Stack], training: Sequence[TrainerConfig], workers: int | None = None
) -> Iterator[tuple[int, str | None]]:
    """Yields each stack's position and result, as it finishes."""
    if any(one.distributed for one in training):
        raise DefcvrError(
            "A sweep already spreads its jobs over the cores, and cannot also use trainer=ddp. "
            "Remove one of the two; hydra/launcher=fused_slurm spreads a sweep over machines."
        )
    if workers is not None and not (isinstance(workers, int) and workers > 0):
        raise DefcvrError(f"workers={workers} is not valid: give a whole number above 0.")
    if not stacks:
        return
    if any(one.accelerator == "gpu" for one in training):
        workers = workers or 1
    workers = workers or max(min(cores(), int(available_memory() // _WORKER_BYTES)), 1)
    workers = min(workers, len(stacks))
    warm_up()
    context = multiprocessing.get_context("forkserver" if _FORKING else "spawn")
    pool = ProcessPoolExecutor(
        workers, context, _start, (max(cores() // workers, 1), dict(os.environ))
    )
    try:
        futures = {pool.submit(run_stack, stack): place for place, stack in enumerate(stacks)}
        for future in as_completed(futures):
            yield futures[future], future.result()
    except BaseException as error:
        for process in pool._processes.values():  # Otherwise each would finish its stack first.
            process.kill()
        if isinstance(error, BrokenProcessPool):
            raise DefcvrError(
                "A worker process died, perhaps for want of memory. Run the command again in the "
                "same folder with fewer workers; what has finished is kept."
            ) from None
        raise
    finally:
        pool.shutdown(cancel_futures=True)


def _start(threads: int, environment: dict[str, Any]) -> None:
    import torch

    os.environ.update(environment)  # The fork server's dates from when it started.
    torch.set_num_threads(threads)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_follow_parent, daemon=True).start()


def _follow_parent() -> None:
    """A worker that outlived a killed sweep would race with the sweep's next run."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
