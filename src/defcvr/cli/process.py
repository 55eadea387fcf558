"""Settings for a process that does nothing but run one command."""

import atexit
import gc
import io
import logging
import os
import sys
import traceback
import warnings
from typing import Any

from defcvr.terminal import safe_lines


class _UnusedImports:
    """Refuses pandas and scikit-learn to Arrow and LightGBM, which import them if they can."""

    arrow_is_looking = True

    def find_spec(self, name: str, *_: Any) -> None:
        lightgbm = sys.modules.get("lightgbm")
        is_loading = lightgbm is not None and not hasattr(lightgbm, "Booster")
        if name in ("pandas", "sklearn") and (self.arrow_is_looking or is_loading):
            raise ModuleNotFoundError(name)


class LogFormatter(logging.Formatter):
    """For Hydra's log, in which launchers repeat each job's settings."""

    def format(self, record: logging.LogRecord) -> str:
        return safe_lines(super().format(record))


def _escape_libraries_messages() -> None:
    """Their errors and warnings may quote the user's values too."""
    usual = warnings.formatwarning
    warnings.formatwarning = lambda *about, **more: safe_lines(usual(*about, **more))
    sys.excepthook = lambda *error: sys.stderr.write(
        safe_lines("".join(traceback.format_exception(*error)))
    )


def prepare() -> None:
    # Imports make many objects and little garbage, and the collection at exit scans them all.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # DDP warns of a setting that we need.
    _escape_libraries_messages()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def skip_unused_imports() -> None:
    """Saves about a second and 100 MB. A user's own class might need what is left out."""
    import pyarrow as pa

    finder: Any = _UnusedImports()
    sys.meta_path.insert(0, finder)
    pa.array([])  # Arrow looks for pandas once, with its first array.
    finder.arrow_is_looking = False
