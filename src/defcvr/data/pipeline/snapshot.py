"""A log as it was known at a cut-off: which rows train, which test, and what each had shown."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from defcvr.data.pipeline.attribution import attributed, first_conversions
from defcvr.data.pipeline.events import Events, reported
from defcvr.data.pipeline.faults import (
    Fault,
    early_remedy,
    faulty_cells,
    never_remedy,
    refuse_weightless,
)
from defcvr.data.pipeline.filters import EMPTY as EMPTY
from defcvr.data.pipeline.filters import Where, matching
from defcvr.data.pipeline.observation import StalledFeed, latest_time, stalled_feed, usual_lag
from defcvr.data.pipeline.relational import by_frequency
from defcvr.data.table import Clock, Codes, ExtraCodes, Flags, Floats, Index, Table, slices
from defcvr.data.times import DAY, NEVER, TICKS, Micros, TimeAxis, TimeGrid, in_words
from defcvr.data.weights import click_counts, tempered
from defcvr.errors import DefcvrError, counted

_MOST_EARLIER = 200_000
"""Enough clicks to show the long delays."""


@dataclass(frozen=True)
class SnapshotSettings:
    """A source's settings of the same names, with times in microseconds. None is the default.

    Attributes:
        simulated: If so, displays without a click have labels too, and are among the test rows.
    """

    window: int
    as_of: int | None
    observed_until: int | None
    train_period: int | None
    test_period: int | None
    where: Where
    negative_delay: str
    refund_window: int
    simulated: bool = False
    attribution: str | None = None
    report_lag: int | None = None

    @property
    def limit(self) -> int:
        """From this moment on, nothing may decide how the log is read."""
        return next(t for t in (self.as_of, self.observed_until, NEVER) if t is not None)


class Snapshot:
    """The rows of a log on either side of the cut-off. Each click has its first conversion only.

    A conversion counts if it *happened* within the window, and is seen from when it was *reported*.
    So `delay` runs to the report, and the `clock` waits for the window and the `report_lag`.

    Attributes:
        events: With each conversion beside the click that it is attributed to.
        first: The positions of the clicks' first conversions among those.
        grid: What the times below are on. It fits the coarser of the clicks and the conversions.
        cutoff: Clicks from then on are not known.
        observed: Conversions from then on are not known. It is before the cut-off if their feed
            is behind; then `stall` has the evidence, unless the user said so.
        end: When observation ended, cut-off or not.
        latest: Just after the log's latest time that is not stray.
        strays, stray_count: The times that lie far beyond the end, and how many the log has.
        matching: How many rows `where` has kept.
        train, test, unclicked: Ascending rows of the log.
        earlier: The clicks before the training period.
        immature_later: How many clicks after the cut-off are too recent to test on.
        faults: What was wrong with the rows that are in none of them.
        elapsed: Of the training rows, in days; 0 if the click came after observation had ended.
        delay: Of those, in days; NaN unless a conversion within the window was seen.
        converted: Where it is not NaN.
        weight: Of those, as the log gives it.
        from_totals: Whether the rows were made from totals, and so are none that the user knows.
    """

    from_totals = False

    def __init__(self, events: Events, settings: SnapshotSettings) -> None:
        self.settings = settings
        self.events = events = self._attributed(events)
        self.notes: list[str] = []
        chosen, clicked = matching(settings.where, events.text, len(events)), events.clicked()
        self.matching = int(chosen.sum())
        usable, self.faults = faulty_cells(events, chosen & ~events.repeated)

        self.first = first_conversions(events, settings.window)
        self._set_grid(usable)
        self._click = self.grid.times(events.click_time)
        dropped = self._negative_delays(usable & clicked)
        self._set_clock(usable)
        self._set_ends(usable, clicked)
        usable[dropped] = False
        self._set_rows(usable, clicked)

        self.elapsed, self.delay = self._follow_up(self.train)
        self.converted = ~np.isnan(self.delay)
        self.weight = self.column(events.roles.weight, self.train)
        if self.weight is not None:
            refuse_weightless(str(events.roles.weight), self.weight, self.converted)

    def _attributed(self, events: Events) -> Events:
        rule, settings = self.settings.attribution, self.settings
        return attributed(events, rule, settings.window, settings.limit) if rule else events

    def _latest_time(self, click: Micros, conversion: Micros) -> int:
        return latest_time(click, conversion, self._wait)

    def _firsts(self) -> tuple[Index, Micros, Micros]:
        """The rows that have a conversion, ascending; when each one's happened; and its report."""
        found = self.events.conversions
        rows, happened = (np.asarray(found[name])[self.first] for name in ("row", "time"))
        return rows, happened, reported(found)[self.first]

    def _set_grid(self, usable: Flags) -> None:
        """Only what was known at the cut-off decides the resolution."""
        settings, events, (rows, happened, report) = self.settings, self.events, self._firsts()
        known = usable & (events.click_time < settings.limit)
        seen = known[rows] & (report < settings.limit)
        rows, happened = rows[seen], happened[seen]
        samples = events.click_time[known], happened, report[seen]
        tick = max(TimeGrid.fitting(events.axis, moments).tick for moments in samples)
        if events.roles.is_delay and (delay := happened - events.click_time[rows]).any():
            tick = max(tick, TimeGrid.fitting(TimeAxis(), delay).tick)
        self.grid = TimeGrid(self.events.axis, tick)
        self.window = settings.window // tick * tick
        if not self.window:
            raise DefcvrError(
                f"The log's times are given to the {TICKS[tick]}, which is too coarse for a "
                f"window of {in_words(settings.window)}. Set a longer dataset.window."
            )

    def _set_clock(self, usable: Flags) -> None:
        grid, lag = self.grid, self.settings.report_lag
        if lag is None and self.events.roles.report_time:
            rows, happened, report = self._firsts()
            seen = usable[rows] & (report < self.settings.limit)
            lags = grid.between(grid.times(happened[seen]), grid.times(report[seen]))
            lag = usual_lag(lags, min(DAY, self.window))
        self.report_lag = -(-(lag or 0) // grid.tick) * grid.tick
        self._wait = self.window + self.report_lag
        self.clock = Clock(self._wait / DAY, grid.tick / DAY if grid.tick > 1 else 0.0)

    def _set_ends(self, usable: Flags, clicked: Flags) -> None:
        settings, click, tick = self.settings, self._click, self.grid.tick
        conversion, (converted, _, report) = np.full(len(click), NEVER), self._firsts()
        conversion[converted] = self.grid.times(report)

        def stall_before(end: int) -> StalledFeed | None:
            rows = usable & clicked & (click < end)
            weight = self.column(self.events.roles.weight, rows)
            return stalled_feed(click[rows], conversion[rows], weight, end, tick, self.clock)

        rows = slice(None) if usable.all() else usable  # A slice copies nothing.
        latest = self._latest_time(click[rows], conversion[rows]) if usable.any() else 0
        self.latest = latest // tick * tick + tick
        self.cutoff = self.latest if settings.as_of is None else self.grid.floor(settings.as_of)
        self.stall = None
        if settings.observed_until is None:
            self.stall = stall_before(self.cutoff)
            self.end = self.observed = self.stall.start if self.stall else self.cutoff
            if self.latest > self.cutoff:
                later = stall_before(self.latest)
                self.end = max(later.start if later else self.latest, self.observed)
        else:
            self.end = self.grid.floor(settings.observed_until)
            if settings.as_of is None:
                self.cutoff = max(self.cutoff, self.end)
            self.observed = min(self.end, self.cutoff)
        beyond = max(self.latest, self.cutoff, self.end)
        stray = [np.flatnonzero(usable & (t >= beyond) & (t != NEVER)) for t in (click, conversion)]
        self.strays = np.concatenate([click[stray[0]], conversion[stray[1]]])
        self.stray_count = sum(map(self.events.count, stray))

    def _negative_delays(self, clicks: Flags) -> Index:
        """The rows to leave out for a conversion before the click, with a note or a fault."""
        events, click, spell = self.events, self._click, self.grid.spell
        rows, happened, _ = self._firsts()
        early = clicks[rows] & (self.grid.between(click[rows], self.grid.times(happened)) < 0)
        rows, happened = rows[early], happened[early]
        if not len(rows):
            return rows
        problem = f"{counted(events.count(rows), 'row')} with a conversion before the click"
        never, remedy = never_remedy(events, rows, happened), self.settings.negative_delay
        # Where most rows hold a date that means never, either remedy would leave only conversions.
        if remedy != "error" and not (never and 2 * events.count(rows) > events.count(clicks)):
            done = "Set the delay to 0 in" if remedy == "clip" else "Dropped"
            self.notes.append(f"{done} {problem}. {early_remedy(events, never, False)}".strip())
            return rows[:0] if remedy == "clip" else rows
        samples = "; ".join(
            f"{events.place(row)}: clicked {spell(click[row])}, converted {spell(time)}"
            for row, time in zip(rows[:3], self.grid.times(happened[:3]), strict=True)
        )
        self.faults.append(Fault(f"{problem} ({samples}).", early_remedy(events, never, True)))
        if not (never or events.joined):
            return rows
        # The clicks are sound, so an audit counts them, without those conversions.
        own, time = (np.asarray(events.conversions[name]) for name in ("row", "time"))
        sound = self.grid.between(click[own], self.grid.times(time)) >= 0
        self.events = events.with_conversions(events.conversions.filter(sound))
        self.first = first_conversions(self.events, self.settings.window)
        return rows[:0]

    def _set_rows(self, usable: Flags, clicked: Flags) -> None:
        settings, click, axis = self.settings, self._click, self.events.axis
        start = self.observed - settings.train_period if settings.train_period else -NEVER
        before = usable & (click < self.cutoff) & (click >= start)
        later = usable & (click >= self.cutoff) & (clicked | settings.simulated)
        if settings.test_period:
            later &= click < self.cutoff + settings.test_period
        self.train, self.unclicked = _rows(before & clicked), _rows(before & ~clicked)
        self.test = _rows(later & (click < self.end - self._wait))
        self.immature_later = self.events.count(later) - self.events.count(self.test)
        self.earlier = _rows(usable & clicked & (click < start))
        if not (click[self.train] < self.observed).any():
            self.refuse_faults()
            period = " and within dataset.train_period" if len(self.earlier) else ""
            raise DefcvrError(
                f"No click lies before the cut-off ({self.grid.spell(self.observed)}){period}. The "
                f"first is at {axis.spell(axis.wall(axis.first))}; check dataset.as_of."
            )

    def refuse_faults(self) -> None:
        if self.faults:
            raise DefcvrError(f"The log has {self.faults[0].problem} {self.faults[0].remedy}")

    def column(self, name: str | None, rows: Index | Flags) -> Floats | None:
        """These rows of a column of numbers, if it is named."""
        return None if name is None else self.events.number(name)[rows].astype(np.float32)

    def click_times(self, rows: Index) -> Micros:
        """On the wall clock."""
        return self.events.axis.local(self.events.click_time[rows])

    def conversions(self, rows: Index, until: int) -> tuple[Index, Micros]:
        """Which of these rows were reported converted before `until`, at any delay, and when."""
        which, _, report = self._known(rows, until)
        return which, report

    def delays(self, rows: Index, until: int) -> tuple[Index, Micros]:
        """The same rows, and how long after the click each conversion happened."""
        which, happened, _ = self._known(rows, until)
        return which, self._since_click(rows[which], happened)

    def _known(self, rows: Index, until: int) -> tuple[Index, Micros, Micros]:
        """`_firsts` as reported before `until`, by the positions among these rows."""
        converted, happened, report = self._firsts()
        is_known = np.zeros(len(self.events), bool)
        is_known[converted] = self.grid.times(report) < until
        which = np.flatnonzero(is_known[rows])
        at = np.searchsorted(converted, rows[which])
        return which, happened[at], report[at]

    def _since_click(self, rows: Index, moments: Micros) -> Micros:
        return np.maximum(self.grid.between(self._click[rows], self.grid.times(moments)), 0)

    def labels(self, rows: Index) -> Flags:
        """Whether these rows had converted within the window when observation ended."""
        which, delay = self.delays(rows, self.end)
        label = np.zeros(len(rows), bool)
        label[which] = delay <= self.window
        return label

    def settled(self, rows: Index) -> Flags:
        """Whether these rows had been followed for a whole window when observation ended."""
        return self._click[rows] < self.end - self._wait

    def _follow_up(self, rows: Index) -> tuple[Floats, Floats]:
        """The `elapsed` and the `delay` of any rows before the cut-off."""
        elapsed = np.empty(len(rows), np.float32)
        for part in slices(len(rows)):
            micros = self.grid.between(self._click[rows[part]], self.observed)
            elapsed[part] = np.maximum(micros, 0) / DAY
        which, happened, report = self._known(rows, self.observed)
        inside = (self._since_click(rows[which], happened) <= self.window) & (elapsed[which] > 0)
        which = which[inside]
        micros = np.minimum(self._since_click(rows[which], report[inside]), self._wait)
        delay = np.full(len(rows), np.nan, np.float32)
        # In float32, a delay one second short of the elapsed time may round up to it.
        delay[which] = np.minimum(micros / DAY, np.nextafter(elapsed[which], np.float32(0)))
        return elapsed, delay

    @cached_property
    def tempered_weight(self) -> Floats | None:
        """`weight` for learning from, where no single row may outweigh the log."""
        return tempered(self.weight, self.delay, self.elapsed, self.clock)

    @cached_property
    def earlier_sample(self) -> Index:
        """Clicks before the training period, as far as they are needed to span two windows."""
        rows = self.earlier[self._follow_up(self.earlier)[0] <= 2 * self.clock.maturity]
        return rows[:: len(rows) // _MOST_EARLIER + 1]

    def value_counts(self, name: str, most: int) -> tuple[list[str], np.ndarray]:
        """A column's values in the rows before the cut-off, and the clicks that each is worth.

        The most frequent come first. Any after the `most` may be left out.
        """
        rows = np.concatenate([self.train, self.unclicked])
        return by_frequency(self.events.text(name).take(rows), self.evidence())

    def evidence(self) -> Floats | None:
        """The `click_counts` of the training rows and then the unclicked ones."""
        weight = click_counts(self.tempered_weight)
        return None if weight is None else np.append(weight, np.ones(len(self.unclicked)))

    def train_table(self, codes: Codes, extra: ExtraCodes | None = None) -> Table:
        weight = self.tempered_weight
        propensity = self.column(self.events.roles.propensity, self.train)
        return Table(
            codes, self.converted, self.delay, self.elapsed, weight, propensity, extra=extra
        )

    def earlier_table(self, codes: Codes, extra: ExtraCodes | None = None) -> Table | None:
        """The rows of `earlier_sample`, if there are any."""
        if not len(rows := self.earlier_sample):
            return None
        roles, (elapsed, delay) = self.events.roles, self._follow_up(rows)
        weight = tempered(self.column(roles.weight, rows), delay, elapsed, self.clock)
        propensity = self.column(roles.propensity, rows)
        return Table(codes, ~np.isnan(delay), delay, elapsed, weight, propensity, extra=extra)

    @cached_property
    def counts(self) -> dict[str, int]:
        """What was set aside, and why."""
        left_out, count, later = self.events.left_out, self.events.count, self.elapsed == 0
        which, delay = self.delays(self.train, self.observed)
        unclicked = self.unclicked[self.conversions(self.unclicked, self.observed)[0]]
        not_followed = later.sum() if self.weight is None else self.weight @ later
        return {
            "conversions_outside_window": count(self.train[which[delay > self.window]]),
            "repeated_keys": left_out["repeated_keys"],
            "conversions_without_click": left_out["conversions_without_click"],
            "conversions_unattributed": left_out["conversions_unattributed"],
            "further_conversions": left_out["further_conversions"],
            "conversions_without_time": left_out["conversions_without_time"],
            "conversions_of_unclicked": 0 if self.settings.simulated else count(unclicked),
            "clicks_before_period": count(self.earlier),
            "clicks_not_followed": round(not_followed),
            "blank_rows": left_out["blank_rows"],
        }


def _rows(mask: Flags) -> Index:
    return np.flatnonzero(mask).astype(np.int32 if len(mask) < 2**31 else np.int64)
