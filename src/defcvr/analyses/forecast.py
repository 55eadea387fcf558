"""How many conversions the clicks already made will bring in the end."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from defcvr.analyses import forecast_report
from defcvr.analyses.audit_checks import follow_up
from defcvr.analyses.outlook import LEVEL, Outlook, sums
from defcvr.analyses.output import write_table
from defcvr.analyses.training import Config, train
from defcvr.data.curve import estimate_curve
from defcvr.data.dataset import Source
from defcvr.data.logs import ClickSource
from defcvr.data.logs.streams import giving_way
from defcvr.data.logs.views import numbered
from defcvr.data.table import Floats, Table
from defcvr.experiments.inputs import inputs_of
from defcvr.files import write_json
from defcvr.folders import replacing
from defcvr.model import Model
from defcvr.reports.escape import one_line

_SAMPLE = 2000
"""Clicks that stand for all in the model's average pace."""


@dataclass(frozen=True, repr=False)
class Forecast:
    """Totals of conversions within the window. They use `dataset.weight` if there is one.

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
            return f"No click is still open, so the {seen} conversions so far are final."
        return (
            f"{seen} conversions so far, and about {due} still to come: {expected} in all "
            f"({LEVEL:.0%} interval {lower} to {upper})."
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


def forecast_with(model: Model, source: ClickSource, by: str | None = None) -> Forecast:
    """`model` must have been trained on `source`."""
    clicks, cut, groups = source.clicks(), source.cut(), source.groups(by)
    used, group = numbered(groups.store)
    outlook = _outlook(model, clicks)
    weight = outlook.weight

    def totals(group: np.ndarray, own_rates: bool) -> dict[str, np.ndarray]:
        observed = sums(group, weight * clicks.converted)
        lower, upper = outlook.bounds(group, own_rates)
        return {
            "clicks": np.bincount(group),
            "observed": observed.astype(np.int64) if clicks.weight is None else observed,
            "expected": observed + sums(group, weight * outlook.pending),
            "lower": observed + lower,
            "upper": observed + upper,
        }

    columns = totals(group, own_rates=by is not None and len(used) > 1)
    [name] = giving_way([by or "date"], columns)
    table = pa.table({name: pa.array(groups.labels).take(used), **columns})
    total = {key: value.item() for key, value in totals(0 * group, own_rates=False).items()}
    total["to_come"] = total["expected"] - total["observed"]
    actual: Floats = np.full(len(used), np.nan)
    if cut.end > cut.cutoff:
        final = np.where(cut.settled(cut.train), cut.labels(cut.train), np.nan)
        actual = sums(group, weight * final)
        if not np.isnan(actual).any():
            total["actual"] = float(actual.sum())
    notes = (*source.notes(cut), f"Method: {model.about['method']}.")
    warnings = tuple(map(str, follow_up(cut, outlook.curve)))
    return Forecast(table, total, actual, by, warnings, notes, inputs_of(source))


def _outlook(model: Model, clicks: Table) -> Outlook:
    """The model says how clicks differ; the log's own curve sets the pace of all of them together.

    Regularisation and a distribution of the wrong shape would otherwise bias every sum alike.
    """
    codes, elapsed, clock = clicks.codes(), clicks.elapsed, model.curve.clock
    curve = estimate_curve(clicks.delay, elapsed, clock, clicks.weight)
    cvr, arrived = model.cvr(codes, elapsed), np.ones(len(clicks))
    sample = np.random.default_rng(0).integers(len(clicks), size=_SAMPLE)
    due = cvr[sample] * (1 if clicks.weight is None else clicks.weight[sample])
    shares = model.arrived(
        np.tile(codes[sample], (len(curve.times), 1)), np.repeat(curve.times, _SAMPLE)
    )
    pace = shares.reshape(-1, _SAMPLE) @ due / due.sum()
    young = np.flatnonzero(elapsed < clock.maturity)
    for rows in np.array_split(young, len(young) // 2**20 + 1):
        equivalent = np.interp(curve.arrived(elapsed[rows]), pace, curve.times)
        arrived[rows] = model.arrived(codes[rows], equivalent)
    return Outlook(clicks, curve, cvr, arrived)
