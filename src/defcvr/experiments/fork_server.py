"""The process from which workers fork. This module imports little, so that it can start early."""

import signal
import sys

FORKING = sys.platform == "linux"


def start_fork_server() -> None:
    """Starts importing Lightning now, once for all workers, while the parent reads configs."""
    if FORKING:
        from multiprocessing import forkserver, resource_tracker

        forkserver.set_forkserver_preload(["defcvr.experiments.preload"])
        resource_tracker.ensure_running()  # Starting it would undo the mask.
        # The server inherits the mask, so Ctrl-C during its imports prints no traceback.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
        try:
            forkserver.ensure_running()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
