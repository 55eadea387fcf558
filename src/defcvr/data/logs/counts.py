"""`dataset=counts`: totals by click day, report day and segment, read as a log of weighted rows.

Later reports revise earlier ones, so the rows before a cut-off are made from the reports before it
alone. The test rows, and what a forecast's clicks then came to, are made from all of them.
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pyarrow as pa

from defcvr.data.dataset import Dataset, Loader
from defcvr.data.io.inputs import FrameInput, Input, fold
from defcvr.data.io.options import ParseOptions
from defcvr.data.io.reader import Reader
from defcvr.data.logs.click_log import ClickLog
from defcvr.data.logs.count_cohorts import Cohorts
from defcvr.data.logs.count_reports import CountColumns, Reports, combined
from defcvr.data.logs.count_rows import WeightedRows
from defcvr.data.logs.files import LogSource
from defcvr.data.pipeline.events import COUNTED, Events
from defcvr.data.pipeline.layout import ColumnRoles
from defcvr.data.pipeline.snapshot import Snapshot, SnapshotSettings
from defcvr.data.table import Codes, ExtraCodes, Flags, Floats, Index, Table, sums
from defcvr.data.times import DAY, unit
from defcvr.errors import DefcvrError

_OF_CLICK_LOGS = (
    *("conversion_time", "conversion_delay", "conversions_where", "attribution", "key", "numeric"),
    *("weight", "propensity", "clicked", "refund_time", "refund_value", "delay_unit", "report_lag"),
    "max_rows",
)


@dataclass
class CountsSource(LogSource):
    """docs/counts.md describes these settings. Here `conversions` names a column."""

    name: str = "counts"
    report_time: str | None = "report_time"
    conversions: str | None = "conversions"
    clicks: str | None = None  # type: ignore[assignment]
    cumulative: bool = False
    segments: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        if not isinstance(self.conversions, str) or not isinstance(self.clicks, str | None):
            raise DefcvrError("With dataset=counts, clicks and conversions name columns.")
        super().__post_init__()
        log = LogSource()
        foreign = [name for name in _OF_CLICK_LOGS if getattr(self, name) != getattr(log, name)]
        if foreign:
            raise DefcvrError(
                f"dataset.{foreign[0]} is for logs with a row for each click. Counts take "
                "click_time, report_time, conversions, clicks, value, cost and categorical."
            )
        names = self.columns().names
        if twice := [name for name in names if [*map(fold, names)].count(fold(name)) > 1]:
            raise DefcvrError(f"The column '{twice[0]}' is given two roles. Name it once.")

    @classmethod
    def of_data(cls, data: Any, conversions: Any, test: Any, settings: Mapping[str, Any]) -> Self:
        column = {} if conversions is None else {"conversions": conversions}
        return super().of_data(data, None, test, {**settings, **column})

    def columns(self) -> CountColumns:
        roles = self.roles()
        amounts = {"conversions": self.conversions, "clicks": self.clicks}
        amounts |= {"value": roles.value, "cost": roles.cost}
        segments = {fold(n): n for n in (*self.segments, *self.where, *self.categorical)}
        return CountColumns(
            self.click_time,
            str(self.report_time),
            {role: name for role, name in amounts.items() if name},
            list(segments.values()),
            {name: one for name, one in self.where.items() if isinstance(one, str)},
            self.cumulative,
        )

    def roles(self) -> ColumnRoles:
        """Those of the weighted rows."""
        cost = None if self.costs or self.cost_frame else self.cost
        times = self.click_time, str(self.report_time)
        return ColumnRoles(
            *times, tuple(self.categorical), weight=COUNTED, value=self.value, cost=cost
        )

    def _patterns(self) -> list[str]:
        return super()._patterns()[:1]

    def inputs(self) -> tuple[list[Input], list[Input]]:
        names, options = self.columns().names, self.parse_options()
        return [*self.frames[:1]] or self._location(self._patterns()[0]).open(names, options), []

    def prepared(self, task: str, by: Sequence[str | None], rates: bool) -> Self:
        if rates and not self.clicks:
            raise DefcvrError(
                f"{task} needs rates, and these counts have no clicks. Set dataset.clicks to their "
                "column. Without one, `forecast` gives the conversions still to come."
            )
        return self.replace(segments=list(dict.fromkeys([*self.segments, *filter(None, by)])))

    def open(self, previous: Loader | None = None) -> "CountsLog":
        return CountsLog(self, previous)


class CountsLog(ClickLog):
    """Reads the reports of `source`, or takes them from `previous` if that has read the same."""

    source: CountsSource

    def __init__(self, source: CountsSource, previous: Loader | None = None) -> None:
        columns, options = source.columns(), source.parse_options()
        self._key = source.name, source.stamp(), source.frames, columns, options
        if isinstance(previous, CountsLog) and previous._key == self._key:
            self._reports: Reports = previous._reports
            self._conventions: dict[str, Any] = previous._conventions
        else:
            reader = Reader(options)
            self._reports = Reports.read(source.inputs()[0], columns, reader)
            self._conventions = asdict(reader.found)
        reports, axis = self._reports, self._reports.axis
        settings, self.has_clicks = source.snapshot_settings(axis), bool(source.clicks)
        if not (window := settings.window // DAY):
            raise DefcvrError("Counts go by the day. Set a dataset.window of 1d or more.")
        reports = _in_order(reports, source.negative_delay)
        if settings.observed_until is not None:
            end = axis.wall(settings.observed_until) // DAY * DAY
            if not (reports.report < end).any():
                raise DefcvrError("Nothing was reported before dataset.observed_until. Check it.")
            reports = reports.take(reports.report < end, "Left out {} from observed_until on.")
        self._end = int(reports.report.max(initial=0)) // DAY + 1
        cutoff = self._end if settings.as_of is None else axis.wall(settings.as_of) // DAY
        self._known = WeightedRows.of(Cohorts.of(_before(reports, cutoff), window))
        known, self._all = self._known.cohorts, None
        self._parts = [(self._known, self._known.day < cutoff)]
        if self._end > cutoff:
            self._all = WeightedRows.of(Cohorts.of(reports, known.window))
            self._parts.append((self._all, self._all.day >= cutoff))

        self.source = (
            source if known.window == window else source.replace(window=f"{known.window}d")
        )
        as_of = int(axis.moments(np.array([cutoff * DAY]))[0])
        self._settings = replace(settings, window=known.window * DAY, as_of=as_of)
        rows = FrameInput(
            pa.concat_tables(self._table(*part) for part in self._parts), "The counts"
        )
        plain = ParseOptions(time_unit=axis.time_unit, timezone=axis.zone)
        self.events = _CountedEvents(lambda: ([rows], []), source.roles(), plain, None)
        self.events.conventions = self._conventions

    def _table(self, rows: WeightedRows, kept: Flags) -> pa.Table:
        roles, time_unit = self.source.roles(), self._reports.axis.time_unit

        def times(day: Index, empty: Flags | None = None) -> pa.Array:
            if time_unit:
                return pa.array(day * (DAY / unit(time_unit)), mask=empty)
            return pa.array(day * DAY, pa.timestamp("us"), mask=empty)

        columns = {roles.click_time: times(rows.day), COUNTED: rows.weight}
        columns[roles.conversion_time] = times(rows.day + rows.delay, rows.delay < 0)
        columns |= {getattr(roles, role): each for role, each in rows.amounts.items()}
        return pa.table(columns | rows.labels()).filter(kept)

    def replace(self, **settings: Any) -> "CountsLog":
        return CountsLog(self.source.replace(**settings), self)

    @cached_property
    def unchecked_snapshot(self) -> Snapshot:
        known = self._known.cohorts
        # A day without increments had no conversions, but one without a snapshot was not seen.
        reported = known.end * DAY if self.source.cumulative else None
        snapshot = CountsSnapshot(self.events, self._settings, reported, self._end * DAY)
        snapshot.notes += known.notes
        kept, variances = self._parts[0][1], self._known.variances().items()
        snapshot.revisions = {role: each[kept][snapshot.train] for role, each in variances}
        if not self.has_clicks:
            snapshot.notes.append("The counts have no clicks, so there are no rates.")
            snapshot.counts.update(clicks_before_period=0, clicks_not_followed=0)
        return snapshot

    def load(self, seed: int) -> Dataset:
        self.source.prepared("Training", (), rates=True)
        if not self.snapshot.converted.any():
            raise DefcvrError(
                f"'{self.source.conversions}' has no conversion within the window before the "
                "cut-off, so there is nothing to learn from. Check dataset.conversions, "
                "dataset.as_of and dataset.window."
            )
        return super().load(seed)

    def finals(self) -> list[Floats]:
        """A cohort's final totals, shared equally among its clicks."""
        snapshot, (known, kept), later = self.snapshot, self._parts[0], self._all
        if later is None:
            return []
        labels = (
            pa.concat_arrays(pair)
            for pair in zip(known.labels().values(), later.labels().values(), strict=True)
        )
        codes = (np.asarray(each.dictionary_encode().indices.fill_null(-1)) for each in labels)
        own, theirs = np.split(combined(np.append(known.day, later.day), *codes), [len(known.day)])
        count = later.weight * (later.delay >= 0) * (later.delay <= known.cohorts.window)
        totals = [
            count,
            *(count * np.nan_to_num(each) for r, each in later.amounts.items() if r == "value"),
        ]
        cohort = own[kept][snapshot.train]
        clicks = sums(own, known.weight)[cohort]
        final = known.day[kept][snapshot.train] < self._end - known.cohorts.window
        return [
            np.where(final, sums(theirs, t, own.max() + 1)[cohort] / clicks, np.nan) for t in totals
        ]


class _CountedEvents(Events):
    """Each row stands for as many clicks as its weight."""

    def count(self, rows: Index | Flags | None = None) -> int:
        return round(self.number(COUNTED)[slice(None) if rows is None else rows].sum())


class CountsSnapshot(Snapshot):
    """The reports say when observation ends, and weights are counts of clicks, whole or not.

    Args:
        reported: Where the reports before the cut-off end, if nothing after them was seen.
        end: Where all reports end.

    Attributes:
        revisions: For `conversions` and any `value`: the variance that revisions to come add to
            each training row.
    """

    revisions: dict[str, Floats]
    from_totals = True

    def __init__(
        self, events: Events, settings: SnapshotSettings, reported: int | None, end: int
    ) -> None:
        self._seen_until, self._last = reported, end
        super().__init__(events, settings)

    def _set_ends(self, usable: Flags, clicked: Flags) -> None:
        super()._set_ends(usable, clicked)
        if self._seen_until is not None and self._seen_until <= self.observed < self.cutoff:
            self.stall = None
        self.observed = min(self.observed, self._seen_until or self.observed)
        self.end = self._last if self._last > self.cutoff else self.observed

    def settled(self, rows: Index) -> Flags:
        """The rows before the cut-off show nothing that was reported after it."""
        click = self._click[rows]
        return click < np.where(click < self.cutoff, self.observed, self.end) - self.window

    def train_table(self, codes: Codes, extra: ExtraCodes | None = None) -> Table:
        return replace(super().train_table(codes, extra), noise=1.0)


def _in_order(reports: Reports, negative_delay: str) -> Reports:
    """Applies `negative_delay` to the reports that have conversions before their click day."""
    early = reports.report // DAY < reports.click // DAY
    wrong = early & (np.nan_to_num(reports.amounts["conversions"]) != 0)
    if negative_delay == "error" and wrong.any():
        raise DefcvrError(
            f"{reports.where(int(wrong.argmax()))} reports conversions before its click day. Check "
            "dataset.click_time and dataset.report_time, or set dataset.negative_delay to drop or "
            "clip."
        )
    if negative_delay == "clip":
        return replace(reports, report=np.where(early, reports.click, reports.report))
    return reports.take(~early, "Left out {} reported before the click day.")


def _before(reports: Reports, cutoff: int) -> Reports:
    """What was reported before the day `cutoff`.

    A table with rows that have no report day groups clicks by the day on which they converted. Its
    clicks and costs were known on the click day, whichever row they stand in.
    """
    known = reports.report < cutoff * DAY
    if reports.undated.any():
        amounts = {
            role: each if role in ("clicks", "cost") else each * known
            for role, each in reports.amounts.items()
        }
        report = np.where(known, reports.report, reports.click)
        reports = replace(reports, amounts=amounts, report=report, undated=reports.undated | ~known)
        known = report < cutoff * DAY
    if not known.any():
        raise DefcvrError(
            f"Nothing was reported before the cut-off ({reports.axis.spell(cutoff * DAY)}). Check "
            "dataset.as_of and dataset.report_time."
        )
    return reports.take(known)
