"""`auto` against LightGBM on a million synthetic clicks, each from the same frame."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.inputs import SEVENTEEN, LogFile
from benchmarks.real_logs import RealLog, fit_method
from benchmarks.timing import timed
from defcvr.metrics.scores import log_losses
from defcvr.reports.tables import ReportTable

_ROWS = 1_430_000
"""A million of them precede the cut-off."""
_WORLDS = {
    "5 columns": {},
    "5 columns that interact": {"interactions": 0.5},
    "17 columns, with ids": {
        "cardinalities": SEVENTEEN[:9],
        "numeric_features": 8,
        "interactions": 0.3,
    },
}
_METHODS = ("auto", "LightGBM, mature rows", "LightGBM, delay ignored")


def million(scratch: Path) -> Iterator[ReportTable]:
    rows = []
    for name, world in _WORLDS.items():
        file = LogFile.write(scratch / "clicks.parquet", _ROWS, world=17, **world)
        settings, cutoff = file.settings, str(file.settings["as_of"])
        known, later, label = RealLog(file.path, settings, [cutoff], "4d").cut(cutoff)
        fit_method("auto", known[::500], settings)  # Neither side's imports are timed.
        for method in _METHODS:
            seconds, predict = timed(partial(fit_method, method, known, settings))
            rows.append([name, method, seconds, log_losses(predict(later), label).mean()])
    yield ReportTable(
        ["log", "method", "seconds", "log loss"],
        rows,
        "One fit to a million synthetic clicks, and its log loss on the next four days",
        formats={"seconds": ".1f", "log loss": ".5f"},
    )
