"""How a command ends on Ctrl-C or SIGTERM."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

from defcvr.system import signals


@contextmanager
def exit_on_signal() -> Iterator[None]:
    """Unwinds the block, ends the processes that it started, and exits with 128 + the signal."""
    received: list[int] = []
    earlier = _descendants()

    def stop(number: int) -> None:
        received.append(number)
        raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)

    with signals.handled_by(stop):
        try:
            yield
        except KeyboardInterrupt:
            received.append(signal.SIGINT)
        finally:
            # On its way up the exception may have become another, such as a failed import.
            if received:
                with signals.handled_by(received.append):
                    _kill(_descendants() - earlier)
                sys.exit(128 + received[0])


def _descendants() -> set[psutil.Process]:
    return set(psutil.Process().children(recursive=True))


def _kill(processes: set[psutil.Process]) -> None:
    """A DDP rank that waits for its peers, or a job of submitit, would outlast a gentler signal."""
    killed = []
    for process in processes:
        with suppress(psutil.Error):
            line = " ".join(process.cmdline())
            if "resource_tracker" in line:  # It frees the others' semaphores, and then ends.
                continue
            process.kill()
            if "forkserver" not in line:  # multiprocessing must collect that one's status itself.
                killed.append(process)
    # Lightning would kill this process too, if it were the first to learn of a rank's death.
    psutil.wait_procs(killed, timeout=1)
