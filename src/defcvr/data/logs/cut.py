"""A log as it was known at a cut-off: which rows train, which test, and what each had shown."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from defcvr.data.logs.axis import DAY, NEVER, TICKS, Micros, in_words
from defcvr.data.logs.parsed import Log
from defcvr.data.table import Clock, Flags, Floats, Index
from defcvr.errors import DefcvrError


@dataclass(frozen=True)
class Plan:
    """Where to cut, in microseconds. None stands for the setting's default.

    Attributes:
        simulated: If so, displays without a click have labels too, and are among the test rows.
    """

    window: int
    as_of: int | None = None
    observed_until: int | None = None
    train_period: int | None = None
    test_period: int | None = None
    negative_delay: str = "error"
    simulated: bool = False


@dataclass(frozen=True)
class Fault:
    """Rows that cannot be right. They are left out of the cut, and training refuses the log."""

    problem: str
    remedy: str


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


class Cut:
    """The rows of a log on either side of the cut-off.

    Times are floored to the log's tick. Where that is a day, they follow the clock on the wall, so
    that a change to summer time does not move them.

    Attributes:
        tick: The resolution in microseconds; 1 if it is finer than a second.
        end: When observation ended.
        train, test, unclicked: Ascending rows of the log.
        faults: What was wrong with the rows that are in none of them.
    """

    def __init__(self, log: Log, plan: Plan, chosen: Flags | None) -> None:
        self.log, self.plan = log, plan
        self.faults: list[Fault] = []
        self.notes: list[str] = []
        usable = ~log.repeated if chosen is None else chosen & ~log.repeated
        clicked = log.clicked()
        usable = self._without_faults(usable, clicked)
        self._set_times(usable)
        usable = self._without_negative(usable, clicked)

        start = self.cutoff - plan.train_period if plan.train_period else -NEVER
        before = usable & (self._click < self.cutoff) & (self._click >= start)
        later = usable & (self._click >= self.cutoff) & (clicked | plan.simulated)
        if plan.test_period:
            later &= self._click < self.cutoff + plan.test_period
        self.train, self.unclicked = _rows(before & clicked), _rows(before & ~clicked)
        self.test = _rows(later & (self._click < self.end - self.window))
        self._immature_later = int(later.sum()) - len(self.test)
        self._earlier = int((usable & clicked & (self._click < start)).sum())
        if not len(self.train):
            self.refuse_faults()
            period = " and within dataset.train_period" if self._earlier else ""
            raise DefcvrError(
                f"No click lies before the cut-off ({self.spell(self.cutoff)}){period}. The first "
                f"is at {log.axis.spell(log.axis.wall(log.axis.first))}; check dataset.as_of."
            )

    def refuse_faults(self) -> None:
        if self.faults:
            raise DefcvrError(f"The log has {self.faults[0].problem} {self.faults[0].remedy}")

    def _fault(self, bad: Flags, problem: str, remedy: str) -> None:
        if bad.any():
            places = ", ".join(map(self.log.place, np.flatnonzero(bad)[:3]))
            self.faults.append(
                Fault(f"{counted(int(bad.sum()), 'row')} {problem} ({places}).", remedy)
            )

    def _without_faults(self, usable: Flags, clicked: Flags) -> Flags:
        log, layout = self.log, self.log.layout
        checks = {f"with no time in '{layout.click_time}'": log.click == NEVER}
        if layout.weight:
            bad = clicked & ~(log.number(layout.weight) >= 0)
            checks[f"with an empty or negative weight in '{layout.weight}'"] = bad
        if layout.propensity:
            chance = log.number(layout.propensity)
            bad = clicked & ~((chance > 0) & (chance <= 1))
            checks[f"whose propensity in '{layout.propensity}' is not in (0, 1]"] = bad
        for problem, bad in checks.items():
            self._fault(usable & bad, problem, "Mend or remove those rows.")
            usable = usable & ~bad
        return usable

    def _set_times(self, usable: Flags) -> None:
        log, plan = self.log, self.plan
        limit = next(t for t in (plan.as_of, plan.observed_until, NEVER) if t is not None)
        known = usable & (log.click < limit)
        samples = log.click[known], log.conversion[known & (log.conversion < limit)]
        self.tick = max(self._tick(moments) for moments in samples)
        self._on_wall = self.tick == DAY
        shift = log.axis.local if self._on_wall else np.asarray
        self._click, self._conversion = shift(log.click), shift(log.conversion)

        def floor(moment: int) -> int:
            return int(shift(np.array([moment]))[0]) // self.tick * self.tick

        self._latest = floor(log.facts["latest"]) + self.tick
        self.end = self._latest if plan.observed_until is None else floor(plan.observed_until)
        self.cutoff = self.end if plan.as_of is None else floor(plan.as_of)
        if self.cutoff > self.end and plan.observed_until is not None:
            raise DefcvrError(
                f"The cut-off ({self.spell(self.cutoff)}) lies after the end of observation "
                f"({self.spell(self.end)}). Choose an earlier dataset.as_of."
            )
        self.end = max(self.end, self.cutoff)
        self.window = plan.window // self.tick * self.tick
        if not self.window:
            raise DefcvrError(
                f"The log's times are given to the {TICKS[self.tick]}, which is too coarse for a "
                f"window of {in_words(plan.window)}. Set a longer dataset.window."
            )
        self.clock = Clock(self.window / DAY, self.tick / DAY if self.tick > 1 else 0.0)

    def _tick(self, moments: Micros) -> int:
        for tick in TICKS if len(moments) else ():
            shift = self.log.axis.local if tick == DAY else np.asarray
            if not any((shift(part) % tick).any() for part in (moments[:1000], moments)):
                return tick
        return 1

    def _without_negative(self, usable: Flags, clicked: Flags) -> Flags:
        rows = np.flatnonzero(usable & clicked & (self._conversion < self._click))
        rows = rows[self._conversion[rows] // self.tick < self._click[rows] // self.tick]
        if not len(rows):
            return usable
        samples = "; ".join(
            f"{self.log.place(row)}: clicked {self.spell(self._click[row])}, converted "
            f"{self.spell(self._conversion[row])}"
            for row in rows[:3]
        )
        problem = f"{counted(len(rows), 'row')} with a conversion before the click"
        if self.plan.negative_delay == "clip":
            self.notes.append(f"Set the delay to 0 in {problem}.")
            return usable
        if self.plan.negative_delay == "drop":
            self.notes.append(f"Dropped {problem}.")
        else:
            remedy = (
                "Set dataset.negative_delay=drop to leave such rows out, or "
                "dataset.negative_delay=clip to give them a delay of 0."
            )
            self.faults.append(Fault(f"{problem} ({samples}).", remedy))
        usable[rows] = False
        return usable

    def wall(self, time: int) -> int:
        """A time of this cut, as the clock on the wall shows it."""
        return time if self._on_wall else self.log.axis.wall(time)

    def spell(self, time: int) -> str:
        return self.log.axis.spell(self.wall(time))

    def click_times(self, rows: Index) -> Micros:
        """On the wall clock."""
        return self.log.axis.local(self.log.click[rows])

    def conversion_times(self, rows: Index) -> Micros:
        """Of the conversions of these rows before the cut-off, at any delay; on the wall clock."""
        return self.log.axis.local(self.log.conversion[rows[self._conversion[rows] < self.cutoff]])

    def _delays(self, rows: Index, until: int) -> tuple[Index, Micros]:
        """Which of these rows converted before `until`, at any delay, and those delays."""
        which = np.flatnonzero(self._conversion[rows] < until)
        ticks = self._conversion[rows[which]] // self.tick - self._click[rows[which]] // self.tick
        return which, np.maximum(ticks, 0) * self.tick

    def labels(self, rows: Index) -> Flags:
        """Whether these rows had converted within the window when observation ended."""
        which, delay = self._delays(rows, self.end)
        label = np.zeros(len(rows), bool)
        label[which] = delay <= self.window
        return label

    @cached_property
    def elapsed(self) -> Floats:
        """Of the training rows, in days."""
        ticks = self.cutoff // self.tick - self._click[self.train] // self.tick
        return (ticks * self.tick / DAY).astype(np.float32)

    @cached_property
    def delay(self) -> Floats:
        """Of the training rows, in days; NaN unless a conversion within the window was seen."""
        which, micros = self._delays(self.train, self.cutoff)
        which, micros = which[micros <= self.window], micros[micros <= self.window]
        delay = np.full(len(self.train), np.nan, np.float32)
        # In float32, a delay one second short of the elapsed time may round up to it.
        delay[which] = np.minimum(micros / DAY, np.nextafter(self.elapsed[which], np.float32(0)))
        return delay

    def settled(self, rows: Index) -> Flags:
        """Whether these rows had been followed for a whole window when observation ended."""
        return self._click[rows] < self.end - self.window

    def eventual(self) -> Flags | None:
        """The final labels of the training rows, if the log runs long enough to show them all."""
        return self.labels(self.train) if self.settled(self.train).all() else None

    def column(self, name: str | None, rows: Index) -> Floats | None:
        return None if name is None else self.log.number(name)[rows].astype(np.float32)

    @cached_property
    def counts(self) -> dict[str, int]:
        """What was set aside, and why."""
        delays = self._delays(self.train, self.cutoff)[1]
        unclicked = int((self._conversion[self.unclicked] < self.cutoff).sum())
        facts = self.log.facts
        return {
            "conversions_outside_window": int((delays > self.window).sum()),
            "repeated_keys": int(self.log.repeated.sum()),
            "conversions_without_click": facts.get("orphans", 0),
            "further_conversions": facts.get("further", 0),
            "conversions_without_time": facts.get("timeless", 0),
            "conversions_of_unclicked": 0 if self.plan.simulated else unclicked,
            "clicks_before_period": self._earlier,
            "blank_rows": facts["blank_rows"],
        }

    def describe(self) -> list[str]:
        """Sentences on the cut-off, the window and the rows that were set aside."""
        counts = self.counts
        zone = f" {self.log.axis.zone}" if self.log.axis.zone else ""
        default = self.plan.as_of is None and self.plan.observed_until is None
        tick = f" Times count to the {TICKS[self.tick]}." if self.tick in TICKS else ""
        notes = [
            f"Cut-off: {self.spell(self.cutoff)}{zone}{', the end of the log' if default else ''}. "
            f"Window: {in_words(self.window)}.{tick}",
            f"Outside the window, so not counted: "
            f"{counted(counts['conversions_outside_window'], 'conversion')}.",
        ]
        if (gap := self.cutoff - self._latest) > DAY and not self.plan.simulated:
            notes.append(
                f"The log ends {in_words(gap)} before the cut-off. That time counts as observed, "
                "with no conversions."
            )
        for name, noun, sentence in _SET_ASIDE:
            if counts[name]:
                notes.append(sentence.format(counted(counts[name], noun)))
        return notes + self.notes

    def describe_test(self) -> str:
        if len(self.test):
            rest = f"; {self._immature_later:,} more are too recent" if self._immature_later else ""
            return f"Test set: {counted(len(self.test), 'later row')} with final labels{rest}."
        return (
            "No test set: no click after the cut-off has been followed for a whole window. "
            "An earlier dataset.as_of would give one."
        )


_SET_ASIDE = (
    (
        "repeated_keys",
        "click",
        "Left out {} with a repeated key; the earliest of each key is kept.",
    ),
    ("conversions_without_click", "conversion", "Left out {} without a click."),
    ("further_conversions", "conversion", "Left out {} after the first of the same click."),
    ("conversions_without_time", "row", "Left out {} of the conversions with no time."),
    ("conversions_of_unclicked", "conversion", "Left out {} of displays that were not clicked."),
    ("clicks_before_period", "click", "Left out {} from before the training period."),
    ("blank_rows", "blank row", "Skipped {}."),
)


def _rows(mask: Flags) -> Index:
    return np.flatnonzero(mask).astype(np.int32 if len(mask) < 2**31 else np.int64)
