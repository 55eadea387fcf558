"""A stored model against a newer log: the conversions observed, and those due so far."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pyarrow as pa

from defcvr.analyses import monitor_alerts
from defcvr.analyses.monitor_alerts import Alert
from defcvr.analyses.monitor_log import NewerLog
from defcvr.analyses.result import AnalysisResult
from defcvr.analyses.stored import open_as_trained
from defcvr.cohorts.surveillance import Signals
from defcvr.data.dataset import Source
from defcvr.data.io.writing import without_clashes
from defcvr.data.logs import ClickSource
from defcvr.data.logs.settings import as_setting
from defcvr.data.pipeline.notes import describe_rows
from defcvr.data.table import Floats, sums
from defcvr.data.times import DAY, MINUTE, in_words
from defcvr.errors import DefcvrError, counted
from defcvr.experiments.inputs import inputs_of
from defcvr.reports.page import Page
from defcvr.reports.tables import ReportTable
from defcvr.serving.predictor import Predictor
from defcvr.terminal import one_line

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_ROWS, _MOST_DRAWN, _MOST_ALERTS, _MOST_SERIES, _MOST_BARS = 40, 15, 8, 4, 60
_DAYS_BEFORE = 28
"""Of clicks before the watched ones, which a series shows for comparison."""


@dataclass(frozen=True)
class Series:
    """One segment's conversions by the day of the click, or by runs of `days` days.

    Attributes:
        since: Where the watched clicks begin, counted in those runs.
    """

    name: str
    dates: list[str]
    days: int
    since: float
    observed: Floats
    due: Floats


@dataclass(frozen=True, repr=False)
class Monitor(AnalysisResult):
    """docs/monitor.md describes the columns and the alerts.

    Attributes:
        table: A row per segment: the `by` columns, `clicks`, `observed`, `due`, `ratio`, `usual`,
            `tested`, `alert` and `kind`. Without `by`, one row for all clicks.
        total: The same for all clicks.
        alerts: What `alerts.json` holds.
        values: For each feature, the shares of the clicks with an unseen and with an empty value.
        since: From when on the clicks are counted.
    """

    command = "monitor"
    files: ClassVar = {"alerts.json": "alerts", "metrics.json": "total", "monitor.csv": "table"}

    table: pa.Table
    total: dict[str, Any]
    alerts: list[Alert]
    values: pa.Table
    by: tuple[str, ...]
    since: str
    series: tuple[Series, ...]
    notes: tuple[str, ...]
    inputs: tuple[Path, ...] = ()

    def verdict(self) -> str:
        if not self.alerts:
            start = "No alert." if self.total["tested"] else "Too early to tell."
            return f"{start} {self._counts()}"
        return f"{counted(len(self.alerts), 'alert')}. {self.alerts[0]['message']}"

    def _counts(self) -> str:
        total = self.total
        ratio = "" if total["ratio"] is None else f" ({total['ratio']:.0%})"
        if ratio and abs(total["usual"] - 1) > 0.1:
            ratio = f" ({total['ratio']:.0%}, against a usual {total['usual']:.0%})"
        return (
            f"Since {self.since}: {counted(round(total['clicks']), 'click')}, with "
            f"{counted(round(total['observed']), 'conversion')} so far, where the model has "
            f"{total['due']:,.0f} due{ratio}."
        )

    def _messages(self) -> list[str]:
        more = len(self.alerts) - _MOST_ALERTS
        rest = [f"And {more:,} more, in alerts.json."] * (more > 0)
        return [alert["message"] for alert in self.alerts[:_MOST_ALERTS]] + rest

    def summary(self) -> str:
        alerts = [f"Alert: {message}" for message in self._messages()]
        lines = [*alerts, self._counts() if alerts else self.verdict(), *self.notes]
        return "\n".join([*map(one_line, lines), "", self._segments_table(10).text()])

    def plot(self) -> "Figure":
        """Observed over due, for all clicks and for the segments that alert or are largest."""
        from defcvr.analyses.monitor_plots import ratio_plot

        return ratio_plot(self._rows(_MOST_DRAWN))

    def page(self) -> Page:
        from defcvr.analyses.monitor_plots import series_plot

        report = Page("Model monitor", f"Clicks since {self.since}")
        for message in self._messages():
            report.callout(message, warning=True)
        report.callout(self._counts() if self.alerts else self.verdict())
        report.heading("Observed against due")
        report.paragraph(
            "Due are the conversions that the model expects to have arrived by now, so clicks "
            "that are still young do not count against it."
        )
        report.figure(self.plot(), "A segment with few conversions strays far by chance alone.")
        report.table(self._segments_table(_MOST_ROWS))
        report.heading("By the date of the click")
        for series in self.series:
            report.figure(series_plot(**vars(series)))
        report.note("Less is due from the latest clicks, which have had less time to convert.")
        report.heading("Values that the model has not seen")
        odd = [row for row in self.values.to_pylist() if row["unseen"] or row["empty"]]
        if odd:
            names = ["Feature", "Unseen", "In training", "Most frequent", "Empty", "Was empty"]
            formats = dict.fromkeys(names, ".1%")
            rows = [list(row.values()) for row in odd]
            report.table(ReportTable(names, rows, note="Shares of the clicks.", formats=formats))
        else:
            report.paragraph("None, and no feature is empty.")
        report.heading("What was read")
        report.bullets(self.notes)
        return report

    def _rows(self, most: int) -> list[dict[str, Any]]:
        """All clicks, and then the segments that alert or have the most due; each with a `name`."""
        order = np.lexsort([-np.asarray(self.table["due"]), ~np.asarray(self.table["alert"])])
        rows = self.table.take(order[:most]).to_pylist() if self.by else []
        named = [row | {"name": ", ".join([*row.values()][: len(self.by)])} for row in rows]
        return [self.total | {"name": "All clicks"}, *named]

    def _segments_table(self, most: int) -> ReportTable:
        shown = self._rows(most)

        def status(row: dict[str, Any]) -> str:
            if row["kind"]:
                return str(row["kind"]).replace("_", " ")
            if row is shown[0] and any(alert["segment"] for alert in self.alerts):
                return "see below"
            if row["usual"] is None:
                return "no past"
            return "ok" if row["tested"] else "too few"

        columns = ("ratio", "usual", "observed", "due", "clicks")
        rows = [[row["name"], status(row), *map(row.get, columns)] for row in shown]
        note = "Ratio is observed over due. Usual is that ratio in earlier weeks."
        if len(self.table) > most:
            note += f" These are {most} of {len(self.table):,} segments; monitor.csv has them all."
        names = [" / ".join(self.by), "Status", *map(str.capitalize, columns)]
        formats = dict.fromkeys(names[2:4], ".0%") | dict.fromkeys(names[4:], ",.0f")
        return ReportTable(names, rows, note=note, formats=formats, breaks=[1])


def monitor(
    model: Predictor,
    source: Source,
    by: str | Sequence[str] | None = None,
    since: Any = None,
    given: Collection[str] = (),
) -> Monitor:
    """Compares the clicks since the model's cut-off, or since `since`, with the model.

    Args:
        given: The settings of `source` that the user has set, even if to their defaults.
    """
    names: list[Any] = list(by) if isinstance(by, list | tuple) else [] if by is None else [by]
    if not all(isinstance(name, str) for name in names) or len(set(names)) < len(names):
        raise DefcvrError(f"by={by} must name one column of the clicks, or several different ones.")
    source = ClickSource.required(source, "Monitoring", names, rates=False)
    opened = open_as_trained(model, source, given)
    log = NewerLog.of(model, opened, names, None if since is None else str(as_setting(since)))
    cohorts = log.cohorts()
    signals, changes = monitor_alerts.changes(log, cohorts.common if cohorts else None)
    stalls = [*monitor_alerts.stalled_feed(log), *monitor_alerts.late_start(log)]
    values, odd = monitor_alerts.odd_values(model, log)

    whole = next(iter(stalls), changes.get(-1))
    columns = _columns(log, signals, changes | ({-1: whole} if whole else {}))
    [total] = columns[-1:].to_pylist()
    table = columns[:-2] if names else columns[-1:]
    for at, name in enumerate(without_clashes(names, columns.column_names)):
        table = table.add_column(at, name, log.labels[names[at]])
    drawn = [-1, *(at for at in changes if at >= 0)][:_MOST_SERIES]
    return Monitor(
        table,
        total,
        [*stalls, *changes.values(), *odd],
        pa.Table.from_pylist(values),
        tuple(names),
        _since(log),
        tuple(_series(log, at) for at in drawn),
        tuple(_notes(model, log, values)),
        inputs_of(source),
    )


def _since(log: NewerLog) -> str:
    """To the minute, and not before the day of the first watched click."""
    snapshot, rows = log.snapshot, log.rows[~log.watched.clicks.earlier]
    first = int(snapshot.click_times(snapshot.train[rows]).min()) // DAY * DAY
    return snapshot.grid.axis.spell(
        max(-(-snapshot.grid.wall(log.since) // MINUTE) * MINUTE, first)
    )


def _columns(log: NewerLog, signals: Signals, alerts: dict[int, Alert]) -> pa.Table:
    """A row for each segment, one for the clicks in none, and one for all."""
    clicks, count = log.watched.clicks, len(signals.usual)
    weight = log.weight * ~clicks.earlier
    totals = (
        sums(log.watched.segment, weight * x, count - 1)
        for x in (1, clicks.converted, clicks.chance)
    )
    made, observed, due = (np.append(each, each.sum()) for each in totals)
    earlier = np.append(sums(log.watched.segment, clicks.earlier, count - 1), 1)
    is_new = earlier + log.watched.trained == 0
    kinds: list[str | None] = [None] * count
    for at, alert in alerts.items():
        kinds[at] = alert["kind"]
    return pa.table(
        {
            "clicks": made,
            "observed": observed,
            "due": due,
            "ratio": pa.array(observed / np.maximum(due, 1e-300), mask=due == 0),
            "usual": pa.array(signals.usual, mask=is_new),
            "tested": signals.tested,
            "alert": [kind is not None for kind in kinds],
            "kind": pa.array(kinds, pa.string()),
        }
    )


def _series(log: NewerLog, segment: int) -> Series:
    snapshot, clicks = log.snapshot, log.watched.clicks
    day, since = (
        snapshot.click_times(snapshot.train[log.rows]) // DAY,
        snapshot.grid.wall(log.since),
    )
    first = int(day[day >= since // DAY - _DAYS_BEFORE].min())
    length = int(day.max()) - first + 1
    days = 1 if length <= _MOST_BARS else 7 * math.ceil(length / _MOST_BARS / 7)
    # The runs end on the last day, and the oldest is left out unless it is whole.
    first, count = first + length % days, length // days
    rows = np.flatnonzero((day >= first) & ((log.watched.segment == segment) | (segment < 0)))
    observed, due = (
        sums((day[rows] - first) // days, (log.weight * x)[rows], count)
        for x in (clicks.converted, clicks.chance)
    )
    name = ", ".join(each[segment].as_py() for each in log.labels.values())
    dates = [snapshot.events.axis.spell((first + at * days) * DAY) for at in range(count)]
    start = (since / DAY - first) / days
    return Series(name if segment >= 0 else "All clicks", dates, days, start, observed, due)


def _notes(model: Predictor, log: NewerLog, values: list[monitor_alerts.Values]) -> list[str]:
    snapshot = log.snapshot
    unseen = [f"{row['feature']} {row['unseen']:.1%}" for row in values if row["unseen"]]
    notes = [
        f"Model: {model.about.get('method', 'unknown')}. Window: {in_words(snapshot.window)}. The "
        f"log is read up to {snapshot.grid.spell(snapshot.cutoff)}.",
        f"Values unseen in training: {', '.join(unseen) or 'none'}.",
        *describe_rows(snapshot),
    ]
    if note := log.recorded.note():
        notes.append(note)
    if not log.watched.clicks.earlier.any():
        notes.append(
            "The log has no earlier clicks to show what is usual, so only large changes alert. "
            "Include some weeks from before the cut-off."
        )
    return notes
