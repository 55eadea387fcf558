"""What changed: the steps, bursts and shocks that the cohort model is sure of, in a user's terms.

The model finds an event. Its size is then read off the log itself, corrected only for the delay,
so that the figures agree with the rates that a reader sees. The model takes a segment with most of
the conversions for all clicks, and hedges between a step and a wave. So each segment's own counts
are searched for a step too.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from statistics import NormalDist
from typing import Any

import numpy as np
from scipy.special import xlogy

from defcvr.analyses.forecast_view import YOUNG
from defcvr.cohorts.counts import Triangle
from defcvr.cohorts.inference import Event, Posterior
from defcvr.cohorts.model import CohortModel
from defcvr.cohorts.pending import COVERAGE, TAILS
from defcvr.data.pipeline.snapshot import Snapshot
from defcvr.data.table import Flags, Floats, sums
from defcvr.data.times import DAY, TimeAxis, from_days
from defcvr.terminal import one_line

_SURE = 0.75
"""The posterior chance from which an event is reported. Steady segments seldom pass a half."""
_LEAST_CHANGE, _LEAST_BEFORE = 0.1, 10
"""A smaller change is no news, and fewer conversions before it are no yardstick."""
_LEAST_SHOCK = 15
"""In conversions. Among many small segments and days, chance gives shocks of fewer."""
_BEFORE = 28
"""A change is measured against this many periods before it."""
_STEPS, _WEEK = np.arange(3, 43), 7
"""A segment's own step is sought so many periods back."""
_CLEAR = 13.5
"""Its deviance must pass this, and `2 log n` more among `n` segments: about 4 standard errors."""
Z = NormalDist().inv_cdf(TAILS[1])
_SUBJECTS = {
    "rate": ("conversion rate", ".2%"),
    "volume": ("daily number of conversions", ",.1f"),
    "cost": ("typical cost of a click", ",.2f"),
    "value": ("typical order value", ",.2f"),
}

Names = Callable[[int], Mapping[str, str] | None]
"""From a field's code to the columns and values that it stands for; None if it is no one value."""


@dataclass(frozen=True)
class Change:
    """A rate or a price that moved, or days on which more or fewer conversions came.

    Attributes:
        kind: `rate_fall` or `rate_rise`, of the clicks of those days; `lull` or `surge`,
            of the conversions that came on those days, whatever their clicks' age;
            `cost_rise` or `cost_fall`, of a click; `value_fall` or `value_rise`, of an order;
            `volume_fall` or `volume_rise`, of a click day's conversions, in counts without clicks.
        segment: From columns to values; empty for all clicks.
        first_day, last_day: On the wall clock of `axis`. The last is None if it is not over.
        before, after: The rates or the prices; or the usual conversions, and those that came.
        lower, upper: The interval of `change`.
        conversions: How many that makes, lost or gained; 0 for a price.
    """

    kind: str
    segment: dict[str, str]
    first_day: int
    last_day: int | None
    before: float
    after: float
    lower: float
    upper: float
    conversions: float
    axis: TimeAxis

    @property
    def start(self) -> str:
        return self.axis.spell(self.first_day * DAY)

    @property
    def end(self) -> str | None:
        return None if self.last_day is None else self.axis.spell(self.last_day * DAY)

    @property
    def is_on_calendar(self) -> bool:
        return self.kind in ("lull", "surge")

    @property
    def change(self) -> float:
        return self.after / self.before - 1

    @property
    def is_bad(self) -> bool:
        return self.kind in ("rate_fall", "volume_fall", "lull", "cost_rise", "value_fall")

    @property
    def is_news(self) -> bool:
        return self.lower * self.upper > 0 and abs(self.change) > _LEAST_CHANGE

    def may_explain(self, other: "Change") -> bool:
        """Whether it holds for all of the other's clicks, on some of its days, in its direction."""
        last = min(self.last_day or np.inf, other.last_day or np.inf)
        within = self.segment.items() <= other.segment.items()
        return (
            within and self.is_bad == other.is_bad and max(self.first_day, other.first_day) <= last
        )

    def __str__(self) -> str:
        segment = ", ".join(f"{name}={value}" for name, value in self.segment.items())
        who = one_line(segment) or "All clicks"
        when = f"since {self.start}" if self.end is None else f"from {self.start} to {self.end}"
        when = f"on {self.start}" if self.end == self.start else when
        if self.is_on_calendar:
            return (
                f"{who}: {self.after:,.0f} conversions came {when}, where {self.before:,.0f} were "
                f"usual ({self.change:+.0%}). Old clicks were affected too, so this looks like "
                f"{'an outage or a holiday' if self.is_bad else 'a sale or a backlog'}."
            )
        subject, spec = _SUBJECTS[self.kind.partition("_")[0]]
        least, most = (f"{size:.0%}" for size in sorted(map(abs, (self.lower, self.upper))))
        interval = f" ({COVERAGE:.0%} interval {least} to {most})" * (least != most)
        sentence = (
            f"{who}: the {subject} {'is' if self.end is None else 'was'} "
            f"{'down' if self.change < 0 else 'up'} {abs(self.change):.0%}{interval} {when}, from "
            f"{self.before:{spec}} to {self.after:{spec}}."
        )
        if not self.conversions:
            return sentence
        count = f"{abs(self.conversions):,.0f} {'fewer' if self.is_bad else 'more'}"
        return f"{sentence} The clicks of those days bring about {count} conversions."

    def to_json(self) -> dict[str, Any]:
        """A log whose times are no dates has its days only in the message."""
        days = {name: getattr(self, name) if self.axis.dated else None for name in ("start", "end")}
        figures = "before", "after", "change", "lower", "upper", "conversions"
        said = {"kind": self.kind, **days, "message": str(self), "segment": self.segment}
        return said | {name: float(getattr(self, name)) for name in figures}


def changes(
    model: CohortModel, snapshot: Snapshot, names: Mapping[int, Names], unit: float
) -> list[Change]:
    """Of all clicks, and of each fitted field's values.

    Args:
        names: For each field whose changes are wanted.
        unit: What one click of evidence counts for in the log's own weights.
    """
    clicks = model.common.triangle.clicks
    reader = _Reader(model.common.triangle, snapshot, model.common.posterior.dispersion, unit)
    found = [*reader.changes(model.common.posterior, 0, np.ones(len(clicks.rate), bool), {})]
    named, values = [], {at: clicks.codes[:, at].copy() for at in model.segments}
    for at, fit in model.segments.items():
        for number, code in enumerate(fit.values):
            if at in names and (segment := names[at](int(code))):
                found += reader.changes(fit.posterior, number, values[at] == code, segment)
                named.append((at, code, segment))
    least = _CLEAR + 2 * np.log(max(len(named), 1))
    for at, code, segment in named:
        rows = values[at] == code
        if step := reader.step(rows, segment, least):
            found = reader.with_step(found, step, rows)
    return found


def most_pressing_first(found: Iterable[Change]) -> tuple[Change, ...]:
    """Those that are not over, the largest first; then the others, the latest first."""
    return tuple(sorted(found, key=lambda c: (-(c.last_day or np.inf), -abs(c.conversions))))


@dataclass(frozen=True)
class _Reader:
    """Periods count back from the end of observation, so a run goes from `latest` to `stop`."""

    triangle: Triangle
    snapshot: Snapshot
    dispersion: float
    unit: float

    def changes(
        self, fit: Posterior, number: int, rows: Flags, segment: Mapping[str, str]
    ) -> Iterator[Change]:
        """Of the fit's segment `number`, whose clicks are `rows`."""
        runs: list[tuple[str, int, int]] = []
        for event in fit.events:
            for axis, kinds in (("click", ("step", "burst")), ("calendar", ("shock",))):
                chance = (event.chance * fit.is_kind(event, *kinds))[number]
                if chance.sum() < _SURE:
                    continue
                first, stop = (
                    end[number, chance.argmax()] - fit.axes[axis].start for end in event.span
                )
                cells = (fit.counts.index[axis] >= first) & (fit.counts.index[axis] < stop)
                periods = self.triangle.cohort - self.triangle.delay * (axis == "calendar")
                periods = periods[cells[fit.counts.cell]]
                run = max(int(periods.min(initial=2**30)), 0), int(periods.max(initial=0)) + 1
                # Two events may share one change between them.
                if any(a == axis and abs(b - run[0]) + abs(c - run[1]) <= 2 for a, b, c in runs):
                    continue
                runs.append((axis, *run))
                if axis == "click":
                    change = self._rate(rows, segment, *run)
                else:
                    change = self._shock(fit, event, number, cells, segment, *run)
                if change and change.is_news:
                    yield change

    def step(self, rows: Flags, segment: Mapping[str, str], least: float) -> Change | None:
        """The likeliest change that lasts, if its deviance over the scatter passes `least`."""
        totals = self._totals(rows, _STEPS[-1] + _BEFORE)
        after, both = totals[:, _STEPS], totals[:, _STEPS + _BEFORE]
        deviance = 2 * (_likelihood(after) + _likelihood(both - after) - _likelihood(both))
        deviance *= after[1] >= YOUNG * after[2]
        stop = int(_STEPS[deviance.argmax()])
        sides = totals[:, : stop + 1], totals[:, stop : stop + _BEFORE + 1]
        # The scatter of days takes in weekdays and large buyers, and that of weeks the waves.
        scatter = max(self.dispersion, _scatter(sides, 1), _scatter(sides, _WEEK))
        change = self._rate(rows, segment, 0, stop) if deviance.max() > least * scatter else None
        return change if change and change.is_news else None

    def with_step(self, found: list[Change], step: Change, rows: Flags) -> list[Change]:
        """Adds a segment's step if it is its own, in place of what it did to all clicks."""
        known = [change for change in found if change.may_explain(step)]
        if any(change.segment or change.is_on_calendar for change in known):
            return found
        if not known:
            return [*found, step]
        rest = self._rate(~rows, {}, *self._run(step))
        if not rest or max(rest.lower, step.lower) < min(rest.upper, step.upper):
            return found
        for change in known:
            rest = self._rate(~rows, {}, *self._run(change))
            # These days were picked for their change, so the rest must show it by 3 errors.
            if not (
                rest and rest.kind == change.kind and abs(rest.change) > rest.upper - rest.lower
            ):
                found = [each for each in found if each is not change]
        return [*found, step]

    @cached_property
    def _counted(self) -> Flags:
        return (self.triangle.row > 0) & ~self.triangle.clicks.earlier

    @cached_property
    def _amounts(self) -> tuple[Floats, ...]:
        """Each row's conversions, its clicks, and what is due from it in the end and by now."""
        clicks = self.triangle.clicks
        shown = clicks.due * clicks.arrived(clicks.elapsed, clicks.speed)
        return clicks.weight * clicks.converted, clicks.weight, clicks.due, shown

    def _totals(self, rows: Flags, periods: int) -> Floats:
        """`(3, periods + 1)` or longer: running totals of conversions, exposure and clicks."""
        index = np.flatnonzero(rows & self._counted)
        cohort = self.triangle.row[index] - 1
        seen, made, due, shown = (sums(cohort, each[index], periods) for each in self._amounts)
        # A cohort's clicks count as far as their conversions have had time to show.
        return np.pad(np.cumsum([seen, made * shown / (due + 1e-300), made], 1), ((0, 0), (1, 0)))

    def _rate(
        self, rows: Flags, segment: Mapping[str, str], latest: int, stop: int
    ) -> Change | None:
        totals = self._totals(rows, 2 * stop + _BEFORE)
        # The fit's bins widen with age. Within their width, the likeliest first day is taken.
        reach, oldest = stop // 4, stop + stop // 4 + _BEFORE
        stops = np.arange(max(stop - reach, latest + 1), stop + reach + 1)
        after, before = (
            totals[:, stops] - totals[:, [latest]],
            totals[:, [oldest]] - totals[:, stops],
        )
        best = (_likelihood(after) + _likelihood(before)).argmax()
        (count, exposure, clicked), (usual, earlier, _) = after[:, best], before[:, best]
        if usual < _LEAST_BEFORE or not exposure:
            return None
        rates = min(usual / earlier, 1), min(count / exposure, 1)
        bounds = self._bounds(count, rates[0] * exposure, usual)
        kind = "rate_fall" if rates[1] < rates[0] else "rate_rise"
        days, gained = self._days(latest, stops[best]), (rates[1] - rates[0]) * clicked * self.unit
        return Change(kind, dict(segment), *days, *rates, *bounds, gained, self.snapshot.grid.axis)

    def _shock(
        self,
        fit: Posterior,
        event: Event,
        number: int,
        cells: Flags,
        segment: Mapping[str, str],
        latest: int,
        stop: int,
    ) -> Change | None:
        cells = cells & fit.counts.seen
        count = fit.counts.observed[number] @ cells
        usual = fit.mean(fit.values - fit.amounts(event, "shock"))[number] @ cells
        if abs(count - usual) < _LEAST_SHOCK:
            return None
        bounds, days = self._bounds(count, usual, np.inf), self._days(latest, stop)
        count, usual = count * self.unit, max(usual * self.unit, 1e-9)
        kind = "lull" if count < usual else "surge"
        return Change(
            kind,
            dict(segment),
            *days,
            usual,
            count,
            *bounds,
            count - usual,
            self.snapshot.grid.axis,
        )

    def _bounds(self, count: float, due: float, yardstick: float) -> tuple[float, float]:
        """Of `count / due - 1`, by the score interval; `due` rests on `yardstick` conversions."""
        spread = Z**2 * self.dispersion * (1 + count / yardstick)
        middle, half = count + spread / 2, (spread * (count + spread / 4)) ** 0.5
        return max(middle - half, 0) / max(due, 1e-9) - 1, (middle + half) / max(due, 1e-9) - 1

    def _days(self, latest: int, stop: int) -> tuple[int, int | None]:
        """The days that hold the middles of a run's first and last period."""
        grid = self.snapshot.grid
        ago = self.triangle.days_ago(np.array([stop - 0.5, latest + 0.5]))
        first, last = ((grid.wall(self.snapshot.observed) - from_days(days)) // DAY for days in ago)
        return first, last if latest else None

    def _run(self, change: Change) -> tuple[int, int]:
        """The periods of its days, to within one."""
        today = self.snapshot.grid.wall(self.snapshot.observed) / DAY - self.triangle.idle
        last = today if change.last_day is None else change.last_day + 1
        latest = max(round((today - last) / self.triangle.period), 0)
        return latest, max(round((today - change.first_day) / self.triangle.period), latest + 1)


def _likelihood(totals: Floats) -> Floats:
    """Poisson's, at its best rate, up to a term that is the same however the counts are split."""
    return xlogy(totals[0], totals[0] / (totals[1] + 1e-9))


def _scatter(sides: Iterable[Floats], width: int) -> float:
    """Pearson's dispersion of runs of `width` periods, each side around its own rate."""
    squares, freedom = 0.0, 0
    for totals in sides:
        seen, exposure, _ = np.diff(totals[:, ::-width][:, ::-1])
        due = exposure * seen.sum() / (exposure.sum() + 1e-9)
        squares += ((seen - due) ** 2 / (due + 1e-9)).sum()
        freedom += max(int(np.count_nonzero(due)) - 1, 0)
    return squares / max(freedom, 1)
