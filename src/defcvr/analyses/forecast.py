"""How many conversions the clicks already made will bring in the end."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np
import pyarrow as pa

from defcvr.analyses.audit_checks import warnings
from defcvr.analyses.open_clicks import OpenClicks, logged_clicks
from defcvr.analyses.result import AnalysisResult
from defcvr.cohorts.model import CohortModel
from defcvr.cohorts.pending import COVERAGE
from defcvr.config.recipe import Config
from defcvr.data.dataset import Source
from defcvr.data.io.writing import without_clashes
from defcvr.data.logs import ClickLog, ClickSource
from defcvr.data.pipeline.notes import describe
from defcvr.data.pipeline.views import numbered
from defcvr.data.table import Floats, Index, sums
from defcvr.experiments.evaluation import fit_one
from defcvr.experiments.inputs import inputs_of
from defcvr.reports.escape import one_line
from defcvr.reports.page import Page
from defcvr.reports.tables import ReportTable
from defcvr.serving.predictor import Predictor

_MOST_DAYS, _MOST_BARS, _MOST_ROWS = 120, 20, 40


@dataclass(frozen=True, repr=False)
class Forecast(AnalysisResult):
    """Totals of conversions within the window. A row counts as `dataset.weight` clicks.

    Attributes:
        table: A row per group: its label, `clicks`, `observed`, `expected`, `lower` and `upper`.
        total: The same for all clicks, with `to_come`, and `actual` if the log shows it.
        actual: Per group, where the log runs on until its labels are final; else NaN.
        by: The column that makes the groups; None for click days.
        warnings: Reasons to doubt the forecast.
    """

    command = "forecast"
    files: ClassVar = {"metrics.json": "total", "forecast.csv": "table"}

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
        lines = map(one_line, [self.verdict(), *self.hindsight(), *self.warnings, *self.notes])
        return "\n".join([*lines, "", self._groups_table(10).text()])

    def page(self) -> Page:
        from defcvr.analyses.forecast_plots import totals_plot

        drawn = self._shown(_MOST_BARS if self.by else _MOST_DAYS)
        report = Page("Forecast of conversions", self.notes[0])
        report.callout(self.verdict())
        for warning in self.warnings:
            report.callout(warning, warning=True)
        for sentence in self.hindsight():
            report.paragraph(sentence)
        report.heading(f"By {self.by or 'click date'}")
        report.figure(
            totals_plot(self.table.take(drawn), self.actual[drawn], daily=self.by is None),
            f"Conversions within the window. The whiskers are {COVERAGE:.0%} intervals of each "
            "total.",
        )
        report.table(self._groups_table(_MOST_ROWS))
        report.heading("What was read")
        report.bullets(self.notes)
        return report

    def _shown(self, most: int) -> np.ndarray:
        """The latest days, or the groups with the most conversions."""
        if self.by is None:
            return np.arange(len(self.table))[-most:]
        return np.argsort(-np.asarray(self.table["expected"]), kind="stable")[:most]

    def _groups_table(self, most: int) -> ReportTable:
        chosen = self._shown(most)
        names = [self.by or "Click date", "Clicks", "Observed", "Expected", "Lower", "Upper"]
        rows = [list(row.values()) for row in self.table.take(chosen).to_pylist()]
        if not np.isnan(self.actual).all():
            names.append("Then came to")
            rows = [[*row, actual] for row, actual in zip(rows, self.actual[chosen], strict=True)]
        note = (
            f"The {'largest' if self.by else 'latest'} {most} of {len(self.table):,}; "
            "forecast.csv has them all."
        )
        formats = dict.fromkeys(names[1:], ",.0f") | {"Expected": ",.1f"}
        return ReportTable(
            names, rows, note=note if len(self.table) > most else "", formats=formats
        )


def forecast(source: Source, config: Config, by: str | None = None) -> Forecast:
    """Trains at the cut-off, and adds up each open click's chance of converting still."""
    log = ClickSource.required(source, "A forecast").open()
    log.groups(by)  # A mistyped column fails before training.
    return forecast_with(fit_one(source, config, log).fit.model, log, by)


def forecast_with(model: Predictor, log: ClickLog, by: str | None = None) -> Forecast:
    """`model` must have been trained on `log`."""
    snapshot, groups = log.snapshot, log.groups(by)
    used, group = numbered(groups.store)
    clicks = _open_clicks(model, log, by, group)
    columns, total = clicks.totals(group, len(used))
    [name] = without_clashes([by or "date"], columns)
    table = pa.table({name: pa.array(groups.labels).take(used), **columns})
    total["to_come"] = total["expected"] - total["observed"]
    actual: Floats = np.full(len(used), np.nan)
    if snapshot.end > snapshot.cutoff:
        final = np.where(snapshot.settled(snapshot.train), snapshot.labels(snapshot.train), np.nan)
        actual = sums(group, final if snapshot.weight is None else final * snapshot.weight)
        if not np.isnan(actual).any():
            total["actual"] = float(actual.sum())
    notes = (*describe(snapshot), f"Method: {model.about['method']}.")
    doubts = warnings(snapshot, clicks.cohorts)
    return Forecast(table, total, actual, by, doubts, notes, inputs_of(log.source))


def _open_clicks(model: Predictor, log: ClickLog, by: str | None, group: Index) -> OpenClicks:
    """Fits the cohort model, in which the column `by` always has segments of its own."""
    table, earlier = log.clicks(), log.earlier()
    fields, field = table.store.shape[1], None
    if by in log.events.roles.categorical:
        field = [each.name for each in model.encoder.inputs].index(str(by))
    elif by is not None:  # The model does not know the column, so it follows the model's fields.
        field, table = fields, table.with_columns(segment=group.astype(float))
        if earlier is not None:  # Their values are not known, and count as one more.
            earlier = earlier.with_columns(segment=np.full(len(earlier), group.max() + 1))
    clicks = logged_clicks(table, log.snapshot.clock, earlier, model.row_model())
    return OpenClicks(log.snapshot, table, CohortModel(clicks, range(fields), field), field)
