"""Leaving the caller's process as it was found."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

LIGHTNING_LOGGERS = ("pytorch_lightning", "lightning_fabric", "torchmetrics")


@contextmanager
def logging_and_warnings_restored() -> Iterator[None]:
    """Undoes the block's changes to both. Merely importing Lightning makes some."""
    loggers = map(logging.getLogger, LIGHTNING_LOGGERS)
    states = {logger: (logger.level, logger.propagate, logger.handlers[:]) for logger in loggers}
    format_warning = warnings.formatwarning
    try:
        with warnings.catch_warnings():
            yield
    finally:
        warnings.formatwarning = format_warning
        for logger, (level, propagate, handlers) in states.items():
            logger.setLevel(level)
            logger.propagate, logger.handlers = propagate, handlers
