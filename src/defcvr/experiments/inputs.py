"""The files that a run reads, and so must not replace."""

from pathlib import Path

from defcvr.data.dataset import Source
from defcvr.data.logs import ClickSource


def inputs_of(source: Source) -> tuple[Path, ...]:
    """Only a log's files can bear an output's name. They are absolute, to outlast a `chdir`."""
    paths = source.paths() if isinstance(source, ClickSource) else []
    return tuple(path.absolute() for path in paths)
