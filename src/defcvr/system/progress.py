"""Progress bars on standard error. They stay off until the command line turns them on."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from defcvr.terminal import one_line

_console = Console(stderr=True)
_bars = Progress(
    TextColumn("{task.description}", markup=False),
    BarColumn(),
    TaskProgressColumn(),
    TimeElapsedColumn(),
    console=_console,
    transient=True,
    refresh_per_second=4,
)
_enabled = False


def enable(enabled: bool = True) -> None:
    global _enabled
    _enabled = enabled


def is_shown() -> bool:
    return _enabled and _console.is_terminal


@contextmanager
def progress(title: str, total: float | None = None) -> Iterator[Callable[..., None]]:
    """Shows a bar while the block runs, and yields `advance(amount=1, title=None)`."""
    if not is_shown():
        yield lambda amount=1, title=None: None
        return
    task = _bars.add_task(one_line(title), total=total)
    _bars.start()
    try:
        yield lambda amount=1, title=None: _bars.update(
            task, advance=amount, description=title and one_line(title)
        )
    finally:
        _bars.remove_task(task)
        if not _bars.tasks:
            _bars.stop()
