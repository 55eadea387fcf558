"""How many conversions the clicks already made will bring in the end."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from defcvr.analyses import forecast_report
from defcvr.analyses.audit_checks import warnings
from defcvr.analyses.open_clicks import OpenClicks
from defcvr.analyses.output import write_table
from defcvr.analyses.training import Config, train
from defcvr.cohorts import COVERAGE
from defcvr.data.dataset import Source
from defcvr.data.io.writing import without_clashes
from defcvr.data.logs import ClickSource
from defcvr.data.logs.views import numbered
from defcvr.data.table import Floats, sums
from defcvr.experiments.inputs import inputs_of
from defcvr.reports.escape import one_line
from defcvr.serving.predictor import Predictor
from defcvr.system.files import write_json
from defcvr.system.folders import replacing


@dataclass(frozen=True, repr=False)
class Forecast:
    """Totals of conversions within the window. A row counts as `dataset.weight` clicks.

    Attributes:
        table: A row per group: its label, `clicks`, `observed`, `expected`, `lower` and `upper`.
        total: The same for all clicks, with `to_come`, and `actual` if the log shows it.
        actual: Per group, where the log runs on until its labels are final; else NaN.
        by: The column that makes the groups; None for click days.
        warnings: Reasons to doubt the forecast.
    """

    table: pa.Table
    total: dict[str, float]
    actual: Floats
    by: str | None
    warnings: tuple[str, ...]
    notes: tuple[str, ...]
    inputs: tuple[Path, ...] = ()

    def verdict(self) -> str:
        seen, due, expected, lower, upper = (
            f"{self.total[name]:,.0f}"
            for name in ("observed", "to_come", "expected", "lower", "upper")
        )
        if not self.total["to_come"]:
            return f"No more conversions are due, so the {seen} conversions so far are final."
        return (
            f"{seen} conversions so far, and about {due} still to come: {expected} in all "
            f"({COVERAGE:.0%} interval {lower} to {upper})."
        )

    def hindsight(self) -> list[str]:
        """What then came, if the log shows it."""
        if "actual" not in self.total or not self.total["to_come"]:
            return []
        actual = self.total["actual"]
        inside = self.total["lower"] <= actual <= self.total["upper"]
        return [
            f"The log runs on past the cut-off, which the forecast does not use: "
            f"{actual - self.total['observed']:,.0f} more came, {actual:,.0f} in all, "
            f"{'inside' if inside else 'outside'} the interval."
        ]

    def summary(self) -> str:
        """A short account for a terminal."""
        lines = map(one_line, [self.verdict(), *self.hindsight(), *self.warnings, *self.notes])
        return "\n".join([*lines, "", forecast_report.groups(self, 10).text()])

    def __repr__(self) -> str:
        return self.summary()

    def write(self, folder: str | Path) -> Path:
        """Writes `report.html`, `metrics.json` and `forecast.csv`; returns the report's path."""
        with replacing(folder, "forecast", self.inputs) as staged:
            forecast_report.page(self).write(staged / "report.html")
            write_json(staged / "metrics.json", self.total)
            write_table(staged / "forecast.csv", self.table)
        return Path(folder).expanduser() / "report.html"


def forecast(source: Source, config: Config, by: str | None = None) -> Forecast:
    """Trains at the cut-off, and adds up each open click's chance of converting still."""
    source = ClickSource.required(source, "A forecast")
    source.groups(by)  # A mistyped column fails before training.
    return forecast_with(train(source, config)[2].model, source, by)


def forecast_with(model: Predictor, source: ClickSource, by: str | None = None) -> Forecast:
    """`model` must have been trained on `source`."""
    cut, groups = source.cut(), source.groups(by)
    used, group = numbered(groups.store)
    names = [field.name for field in model.encoder.inputs]
    segments = (
        None if by is None else names.index(by) if by in cut.log.layout.categorical else group
    )
    clicks = OpenClicks.of(source.clicks(), cut, source.earlier(), model.row_model(), segments)
    columns, total = clicks.totals(group, len(used))
    [name] = without_clashes([by or "date"], columns)
    table = pa.table({name: pa.array(groups.labels).take(used), **columns})
    total["to_come"] = total["expected"] - total["observed"]
    actual: Floats = np.full(len(used), np.nan)
    if cut.end > cut.cutoff:
        final = np.where(cut.settled(cut.train), cut.labels(cut.train), np.nan)
        actual = sums(group, final if cut.weight is None else final * cut.weight)
        if not np.isnan(actual).any():
            total["actual"] = float(actual.sum())
    notes = (*source.notes(cut), f"Method: {model.about['method']}.")
    return Forecast(
        table, total, actual, by, warnings(cut, clicks.cohorts), notes, inputs_of(source)
    )
