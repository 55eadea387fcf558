"""A log as it was known at a cut-off: which rows train, which test, and what each had shown."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from defcvr.data.logs.observation import Silence, final_silence, latest_time
from defcvr.data.logs.parsed import Log
from defcvr.data.table import Clock, Codes, Flags, Floats, Index, Table
from defcvr.data.times import DAY, NEVER, TICKS, Micros, in_words
from defcvr.data.weights import tempered
from defcvr.errors import DefcvrError

_MOST_EARLIER = 200_000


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
        cutoff: Clicks from then on are not known.
        observed: Conversions from then on are not known. It is before the cut-off if their feed
            is behind; then `silence` has the evidence, unless the user said so.
        end: When observation ended, cut-off or not.
        latest: Just after the log's latest time that is not stray.
        strays: The times that lie far beyond the end, and are set aside.
        train, test, unclicked: Ascending rows of the log.
        earlier: The clicks before the training period.
        immature_later: How many clicks after the cut-off are too recent to test on.
        faults: What was wrong with the rows that are in none of them.
    """

    def __init__(self, log: Log, plan: Plan, chosen: Flags | None) -> None:
        self.log, self.plan = log, plan
        self.faults: list[Fault] = []
        self.notes: list[str] = []
        usable = ~log.repeated if chosen is None else chosen & ~log.repeated
        clicked = log.clicked()
        usable = self._without_faults(usable, clicked)
        self._set_times(usable, clicked)
        usable = self._without_negative(usable, clicked)

        start = self.observed - plan.train_period if plan.train_period else -NEVER
        before = usable & (self._click < self.cutoff) & (self._click >= start)
        later = usable & (self._click >= self.cutoff) & (clicked | plan.simulated)
        if plan.test_period:
            later &= self._click < self.cutoff + plan.test_period
        self.train, self.unclicked = _rows(before & clicked), _rows(before & ~clicked)
        self.test = _rows(later & (self._click < self.end - self.window))
        self.immature_later = int(later.sum()) - len(self.test)
        self.earlier = _rows(usable & clicked & (self._click < start))
        if not (self._click[self.train] < self.observed).any():
            self.refuse_faults()
            period = " and within dataset.train_period" if len(self.earlier) else ""
            raise DefcvrError(
                f"No click lies before the cut-off ({self.spell(self.observed)}){period}. The "
                f"first is at {log.axis.spell(log.axis.wall(log.axis.first))}; check dataset.as_of."
            )
        self._check_weights()

    def _check_weights(self) -> None:
        if (weight := self.weight) is None:
            return
        name = self.log.layout.weight
        if not weight.any():
            raise DefcvrError(
                f"Every weight in '{name}' is 0. A weight is the number of clicks that a row "
                "stands for; check dataset.weight."
            )
        seen = ~np.isnan(self.delay)
        if seen.any() and not weight[seen].any():
            raise DefcvrError(
                f"Every converted row has the weight 0 in '{name}'. A weight is the number of "
                "clicks that a row stands for; check dataset.weight."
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

    def _refuse_revenue(self, rows: Flags) -> None:
        log, name = self.log, str(self.log.layout.weight)
        converted, given = log.conversion != NEVER, log.number(name) > 0
        if (
            (rows & given).any()
            and (rows & ~converted).any()
            and not (rows & given & ~converted).any()
        ):
            raise DefcvrError(
                f"Only converted rows have a weight in '{name}', so it is an outcome such as "
                "revenue. A weight is the number of clicks that a row stands for; unset "
                "dataset.weight."
            )

    def _without_faults(self, usable: Flags, clicked: Flags) -> Flags:
        log, layout = self.log, self.log.layout
        checks = {f"with no time in '{layout.click_time}'": log.click == NEVER}
        if layout.weight:
            self._refuse_revenue(usable & clicked)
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

    def _set_times(self, usable: Flags, clicked: Flags) -> None:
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

        self.window = plan.window // self.tick * self.tick
        if not self.window:
            raise DefcvrError(
                f"The log's times are given to the {TICKS[self.tick]}, which is too coarse for a "
                f"window of {in_words(plan.window)}. Set a longer dataset.window."
            )
        self.clock = Clock(self.window / DAY, self.tick / DAY if self.tick > 1 else 0.0)

        click, conversion = self._click[usable], self._conversion[usable]
        latest = latest_time(click, conversion, self.window) if len(click) else 0
        self.latest = latest // self.tick * self.tick + self.tick
        stated = None if plan.observed_until is None else floor(plan.observed_until)
        self.cutoff = self.latest if plan.as_of is None else floor(plan.as_of)
        self.silence: Silence | None = None
        if stated is None:
            self.silence = self._silence(usable & clicked, self.cutoff)
            self.end = self.observed = self.silence.start if self.silence else self.cutoff
            if self.latest > self.cutoff:
                later = self._silence(usable & clicked, self.latest)
                self.end = max(later.start if later else self.latest, self.observed)
        else:
            self.cutoff = self.cutoff if plan.as_of is not None else max(self.cutoff, stated)
            self.end, self.observed = stated, min(stated, self.cutoff)
        beyond = max(self.latest, self.cutoff, self.end)
        self.strays = np.concatenate([t[(t >= beyond) & (t != NEVER)] for t in (click, conversion)])

    def _silence(self, rows: Flags, end: int) -> Silence | None:
        rows = rows & (self._click < end)
        weight = self.column(self.log.layout.weight, rows)
        return final_silence(
            self._click[rows], self._conversion[rows], weight, end, self.tick, self.clock
        )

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
        """Of the rows that are `seen_converting`; on the wall clock."""
        return self.log.axis.local(self.log.conversion[rows])

    def seen_converting(self, rows: Index) -> Flags:
        """Whether these rows' conversions were seen, at any delay."""
        return self._conversion[rows] < self.observed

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

    def _follow_up_of(self, rows: Index) -> tuple[Floats, Floats]:
        """The `elapsed` and the `delay` of any rows before the cut-off."""
        ticks = np.maximum(self.observed // self.tick - self._click[rows] // self.tick, 0)
        elapsed = (ticks * self.tick / DAY).astype(np.float32)
        which, micros = self._delays(rows, self.observed)
        inside = (micros <= self.window) & (elapsed[which] > 0)
        which, micros = which[inside], micros[inside]
        delay = np.full(len(rows), np.nan, np.float32)
        # In float32, a delay one second short of the elapsed time may round up to it.
        delay[which] = np.minimum(micros / DAY, np.nextafter(elapsed[which], np.float32(0)))
        return elapsed, delay

    @cached_property
    def _follow_up(self) -> tuple[Floats, Floats]:
        return self._follow_up_of(self.train)

    @property
    def elapsed(self) -> Floats:
        """Of the training rows, in days; 0 if the click came after observation had ended."""
        return self._follow_up[0]

    @property
    def delay(self) -> Floats:
        """Of the training rows, in days; NaN unless a conversion within the window was seen."""
        return self._follow_up[1]

    @cached_property
    def weight(self) -> Floats | None:
        """Of the training rows, as the log gives it."""
        return self.column(self.log.layout.weight, self.train)

    @cached_property
    def tempered_weight(self) -> Floats | None:
        """The same for learning from, where no single row may outweigh the log."""
        return tempered(self.weight, self.delay, self.elapsed, self.clock)

    @cached_property
    def earlier_sample(self) -> Index:
        """Clicks before the training period, as far as they are needed to span two windows."""
        rows = self.earlier[self._follow_up_of(self.earlier)[0] <= 2 * self.clock.maturity]
        return rows[:: len(rows) // _MOST_EARLIER + 1]

    def table(self, codes: Codes, rows: Index | None = None) -> Table:
        """The training rows, or other rows before the cut-off, with their codes."""
        if rows is None:
            rows, elapsed, delay, weight = self.train, *self._follow_up, self.tempered_weight
        else:
            elapsed, delay = self._follow_up_of(rows)
            weight = tempered(self.column(self.log.layout.weight, rows), delay, elapsed, self.clock)
        propensity = self.column(self.log.layout.propensity, rows)
        return Table(codes, ~np.isnan(delay), delay, elapsed, weight, propensity)

    def seen_delays(self) -> tuple[Index, Micros]:
        """Which training rows were seen to convert, in the window or after it, and their delays."""
        return self._delays(self.train, self.observed)

    def settled(self, rows: Index) -> Flags:
        """Whether these rows had been followed for a whole window when observation ended."""
        return self._click[rows] < self.end - self.window

    def eventual(self) -> Flags | None:
        """The final labels of the training rows, if the log runs long enough to show them all."""
        return self.labels(self.train) if self.settled(self.train).all() else None

    def column(self, name: str | None, rows: Index | Flags) -> Floats | None:
        return None if name is None else self.log.number(name)[rows].astype(np.float32)

    @cached_property
    def counts(self) -> dict[str, int]:
        """What was set aside, and why."""
        unclicked = int(self.seen_converting(self.unclicked).sum())
        facts, later = self.log.facts, self.elapsed == 0
        return {
            "conversions_outside_window": int((self.seen_delays()[1] > self.window).sum()),
            "repeated_keys": int(self.log.repeated.sum()),
            "conversions_without_click": facts.get("orphans", 0),
            "further_conversions": facts.get("further", 0),
            "conversions_without_time": facts.get("timeless", 0),
            "conversions_of_unclicked": 0 if self.plan.simulated else unclicked,
            "clicks_before_period": len(self.earlier),
            "clicks_not_followed": round(
                later.sum() if self.weight is None else self.weight @ later
            ),
            "blank_rows": facts["blank_rows"],
        }


def _rows(mask: Flags) -> Index:
    return np.flatnonzero(mask).astype(np.int32 if len(mask) < 2**31 else np.int64)
