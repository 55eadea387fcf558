"""Which of a forecast's rows a reader is shown, and the tables that show them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from defcvr.analyses.forecast_rows import ForecastSettings, Rows
from defcvr.analyses.open_clicks import Columns
from defcvr.cohorts.pending import COVERAGE
from defcvr.data.table import Index, sums
from defcvr.reports.tables import Estimate, ReportTable

YOUNG = 0.5
"""With less than this share of its conversions due so far, a total is more model than log."""
_MOST_ROWS, _MOST_NAMED, _LATEST_PERIODS = 40, 8, 6
_SLACK = 0.25
"""In days. A week or a month counts as over if the log ends this close to its end."""
_BY_CLICK = {
    "roas": ("ROAS", ".2f"),
    "cpa": ("CPA", ",.2f"),
    "value": ("Value", ",.0f"),
    "expected": ("Conversions", ",.0f"),
    "observed": ("So far", ",.0f"),
    "cvr": ("CVR", ".1%"),
    "clicks": ("Clicks", ",.0f"),
    "actual": ("Actual conversions", ",.0f"),
    "actual_value": ("Actual value", ",.0f"),
}
"""Each column's heading and format. The answer comes first, as a phone shows only two columns."""
_BY_ARRIVAL = {
    "total": ("Conversions", ",.0f"),
    "expected": ("From clicks made", ",.0f"),
    "future": ("From new clicks", ",.0f"),
    "value": ("Value, clicks made", ",.0f"),
    "future_value": ("Value, new clicks", ",.0f"),
    "actual": ("Actual, clicks made", ",.0f"),
}
_SETTLED = 1e-6
"""Bounds that differ by less than this share differ only by rounding."""


@dataclass(frozen=True)
class View:
    """A forecast's rows and columns.

    Attributes:
        cutoff: In days on the log's wall clock.
        refunds: Whether values are net of them.
    """

    rows: Rows
    columns: Columns
    settings: ForecastSettings
    cutoff: float
    refunds: bool

    @property
    def by_arrival(self) -> bool:
        return self.settings.axis == "arrival"

    @property
    def has_panels(self) -> bool:
        """Whether each segment is shown over time."""
        return self.settings.every is not None

    @property
    def main(self) -> str:
        """The column that shows how a segment's clicks convert."""
        return "cvr" if "cvr" in self.columns else "expected"

    def title(self) -> str:
        by, every = " and ".join(self.settings.by), self.settings.every
        if self.by_arrival:
            return f"Conversions by {every} of arrival" + (f" and {by}" if by else "")
        what = "conversions and value" if "value" in self.columns else "conversions"
        parts = " and ".join(filter(None, [by, every]))
        return f"Forecast of {what}" + (f" by {parts}" if parts else "")

    @cached_property
    def ranking(self) -> Index:
        """The segments, those with the highest cost, else value, else conversions first."""
        name = next(name for name in ("cost", "value", "expected") if name in self.columns)
        return np.argsort(-sums(self.rows.segment, self.columns[name]), kind="stable")

    @cached_property
    def current(self) -> int:
        """The first day of the latest period that is over; by arrival, of the first that is not."""
        calendar, period = self.rows.calendar, self.rows.period
        slack = _SLACK / 6 if calendar.every == "day" else _SLACK
        over = calendar.stop(period) <= self.cutoff + slack
        if self.by_arrival:
            return int(period[~over].min())
        return int(period[over].max() if over.any() else period.max())

    def current_name(self) -> str:
        every, day = self.rows.calendar.every, self.rows.calendar.label(self.current)
        if every == "month":
            return self.rows.calendar.short_label(self.current)
        return day if every == "day" else f"the {every} from {day}"

    def last_day(self) -> str:
        return self.rows.calendar.label(self.rows.calendar.stop(self.rows.period[-1:])[0] - 1)

    @cached_property
    def young_segments(self) -> Index:
        """Those that are too young to judge even over all their periods, the largest first."""
        if self.by_arrival or not self.settings.by:
            return np.empty(0, int)
        clicks, segment = self.columns.get("clicks", self.columns["expected"]), self.rows.segment
        young = sums(segment, clicks * self.columns["maturity"]) < YOUNG * sums(segment, clicks)
        return self.ranking[young[self.ranking]]

    def too_young(self) -> list[str]:
        if not len(young := self.young_segments):
            return []
        names = ", ".join(map(self.rows.segments.name, young[:_MOST_NAMED]))
        more = f" and {len(young) - _MOST_NAMED:,} more" * (len(young) > _MOST_NAMED)
        return [f"Too young to judge, with most conversions still to come: {names}{more}."]

    def chosen(self, most: int) -> Index:
        """The largest segments' rows in the `current` period, or else the latest or next rows."""
        rows, rank = np.arange(len(self.rows)), np.argsort(self.ranking)[self.rows.segment]
        if not self.settings.by:
            return (
                rows[self.rows.period >= self.current][:most] if self.by_arrival else rows[-most:]
            )
        if self.has_panels:
            rows = rows[self.rows.period == self.current]
        return rows[np.argsort(rank[rows], kind="stable")[:most]]

    def headline(self, most: int = _MOST_ROWS) -> ReportTable:
        caption = ""
        if self.settings.by and self.rows.timed:
            caption = (
                f"{'Conversions of' if self.by_arrival else 'Clicks of'} {self.current_name()}"
            )
        return self._table(self.chosen(most), caption, periods=not self.settings.by)

    def details(self) -> ReportTable:
        """A few periods of the largest segments: the latest, or by arrival the next."""
        period = self.rows.period
        days = np.unique(period)
        days = (
            days[days >= self.current][:_LATEST_PERIODS]
            if self.by_arrival
            else days[-_LATEST_PERIODS:]
        )
        near, segments = np.isin(period, days), self.ranking[: _MOST_ROWS // len(days)]
        rows = np.concatenate([np.flatnonzero(near & (self.rows.segment == at)) for at in segments])
        caption = f"The {'next' if self.by_arrival else 'latest'} {self.settings.every}s"
        return self._table(rows, caption, periods=True)

    def _table(self, chosen: Index, caption: str, periods: bool) -> ReportTable:
        rows, columns, cells = self.rows, self.columns, {}
        if self.settings.by:
            cells["segment"] = [rows.segments.name(at) for at in rows.segment[chosen]]
        if periods:
            cells["period"] = [rows.calendar.label(day) for day in rows.period[chosen]]
        names = [" / ".join(self.settings.by)] * ("segment" in cells)
        names += [(self.settings.every or "click date").capitalize()] * ("period" in cells)
        headings = _BY_ARRIVAL if self.by_arrival else _BY_CLICK
        shown = [n for n in headings if n in columns and np.isfinite(columns[n][chosen]).any()]
        young = columns.get("too_young", np.zeros(len(rows), bool))[chosen]
        body = [
            [
                *(labels[at] for labels in cells.values()),
                *(self._cell(n, row, young[at]) for n in shown),
            ]
            for at, row in enumerate(chosen)
        ]
        note = f"In brackets, {COVERAGE:.0%} intervals."
        note += " Value is net of refunds." * self.refunds
        note += " * Too young to judge: most conversions are still to come." * bool(young.any())
        if len(chosen) < len(rows):
            note += f" forecast.csv has all {len(rows):,} rows."
        formats = dict(headings[name] for name in shown)
        if "cvr" in shown and np.nanmedian(columns["cvr"][chosen]) < 0.02:
            formats["CVR"] = ".2%"
        breaks = (np.flatnonzero(np.diff(rows.segment[chosen])) + 1).tolist() * (len(cells) > 1)
        return ReportTable([*names, *formats], body, caption, note, formats, breaks)

    def _cell(self, name: str, row: int, young: bool) -> Any:
        value, prefix = self.columns[name][row].item(), "" if name == "expected" else f"{name}_"
        if f"{prefix}lower" not in self.columns:
            return value
        lower, upper = (self.columns[prefix + end][row].item() for end in ("lower", "upper"))
        # CPA's interval has no end if there may be no conversion.
        is_open = lower < upper < np.inf and not np.isclose(lower, upper, _SETTLED, 0)
        interval = (lower, upper) if is_open else None
        is_main = name == ("roas" if "roas" in self.columns else "expected")
        return Estimate(value, interval=interval, mark="*" * bool(young and is_main))
