"""The signals that ask a process to stop: Ctrl-C and SIGTERM."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def handled_by(handler: Callable[[int], None]) -> Iterator[None]:
    """Sends both signals to `handler` while the block runs, unless the process ignores them."""
    previous = {}
    try:
        if threading.current_thread() is threading.main_thread():  # No other may set a handler.
            for number in (signal.SIGINT, signal.SIGTERM):
                # None stands for a handler that was set outside Python, and cannot be put back.
                if (current := signal.getsignal(number)) not in (None, signal.SIG_IGN):
                    previous[number] = current
                    signal.signal(number, lambda received, _: handler(received))
        yield
    finally:
        for number, current in previous.items():
            signal.signal(number, current)


@contextmanager
def deferred() -> Iterator[None]:
    """Lets a short block finish before either signal takes its usual effect."""
    received: list[int] = []
    try:
        with handled_by(received.append):
            yield
    finally:
        for number in received:
            signal.raise_signal(number)
