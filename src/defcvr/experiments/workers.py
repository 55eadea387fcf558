"""Running fits on all cores. The parent process never imports torch."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from typing import Any, cast

from defcvr.config.trainer import TrainerConfig
from defcvr.errors import DefcvrError
from defcvr.experiments.fork_server import FORKING, start_fork_server
from defcvr.experiments.jobs import AnyJob, Job, TuningJob
from defcvr.system.memory import available_memory
from defcvr.system.progress import progress
from defcvr.system.threads import cores, thread_count

_WORKER_BYTES = 2.5e9
"""The memory to allow for each worker: torch, and a data set of a few million rows."""
_MOST_WORKERS = 61 if sys.platform == "win32" else sys.maxsize
"""The limit of `ProcessPoolExecutor`."""


def run_fit(jobs: Sequence[Job] | Sequence[TuningJob]) -> str | None:
    """Trains a sweep's fused jobs, or a study's one. Returns why the latter does not apply."""
    from defcvr.experiments import running

    if isinstance(jobs[0], TuningJob):
        return running.run_tuning_job(jobs[0])
    running.run_jobs(cast(Sequence[Job], jobs))
    return None


def run_fits(
    title: str,
    fits: Sequence[list[AnyJob]],
    workers: int | None = None,
    prepare: Callable[[], None] | None = None,
) -> Iterator[tuple[list[AnyJob], str | None]]:
    """Yields each fit's jobs and what `run_fit` returned, as it finishes.

    Args:
        prepare: Is called in each worker before its first fit.
    """
    workers = _worker_count([fit[0].experiment.training for fit in fits], workers)
    if not fits:
        return
    start_fork_server()
    context = multiprocessing.get_context("forkserver" if FORKING else "spawn")
    others = set(multiprocessing.active_children())
    threads = max(cores() // workers, 1)
    pool = ProcessPoolExecutor(workers, context, _start, (threads, dict(os.environ), prepare))
    try:
        futures = {pool.submit(run_fit, fit): fit for fit in fits}
        with progress(title, sum(map(len, fits))) as advance:
            for future in as_completed(futures):
                yield futures[future], future.result()
                advance(len(futures[future]))
    except BrokenProcessPool:
        raise DefcvrError(
            "A worker process died, perhaps for want of memory. Run the command again in the "
            "same folder with fewer workers; what has finished is kept."
        ) from None
    except BaseException:
        for worker in set(multiprocessing.active_children()) - others:
            worker.kill()  # Otherwise each would finish its fit first.
        raise
    finally:
        pool.shutdown(cancel_futures=True)


def _worker_count(trainers: Sequence[TrainerConfig], wanted: int | None) -> int:
    if any(trainer.distributed for trainer in trainers):
        raise DefcvrError(
            "A sweep already spreads its jobs over the cores, and cannot also use trainer=ddp. "
            "Remove one of the two; hydra/launcher=fused_slurm spreads a sweep over machines."
        )
    if wanted is not None and not (isinstance(wanted, int) and wanted > 0):
        raise DefcvrError(f"workers={wanted} is not valid: give a whole number above 0.")
    on_gpu = any(trainer.accelerator == "gpu" for trainer in trainers)
    usual = 1 if on_gpu else min(cores(), int(available_memory() // _WORKER_BYTES))
    return max(min(wanted or usual, len(trainers), _MOST_WORKERS), 1)


def _start(threads: int, environment: dict[str, Any], prepare: Callable[[], None] | None) -> None:
    import torch

    os.environ.update(environment)  # The fork server's dates from when it started.
    os.environ["OMP_NUM_THREADS"] = str(min(threads, thread_count()))
    torch.set_num_threads(min(threads, torch.get_num_threads()))
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_follow_parent, daemon=True).start()
    if prepare:
        prepare()


def _follow_parent() -> None:
    """A worker that outlived a killed sweep would race with the sweep's next run."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
