"""The totals of a forecast's rows on the axis of arrival: conversions by the day they come.

The clicks already made bring as many as on the other axis, so their draws are only shared out among
the days. The clicks not yet made repeat the latest week, at the rate that a bid would use.
"""

import math
from collections.abc import Callable, Iterator

import numpy as np
from scipy.special import expit

from defcvr.analyses.forecast_axes import Totals
from defcvr.analyses.forecast_money import Money
from defcvr.analyses.forecast_rows import Calendar, ForecastSettings, Rows, Segments
from defcvr.analyses.open_clicks import Columns, OpenClicks, with_total
from defcvr.cohorts.clicks import log_odds
from defcvr.cohorts.pending import DRAWS
from defcvr.cohorts.schedule import Days, Delays
from defcvr.data.pipeline.snapshot import Snapshot
from defcvr.data.table import Floats, Index, sums
from defcvr.data.times import DAY
from defcvr.errors import DefcvrError

_WEEK = 7
_PAST_WEEKS, _USUAL_SWING = 26, 0.15
"""The volume is as unsure as it has been in so many weeks; without two of them, by this much."""
_CHUNK = 2**20

Spread = Callable[[Index, Floats, Floats], list[Floats]]


class Layout:
    """A row for each segment and each period: those with clicks or conversions, then those ahead.

    Attributes:
        today: The day on which observation ended.
        time: Of each training row's click, in days from that day's start.
        edges: Of the days ahead, likewise. They span a window, a week, and whole periods.
        period: The position of each of those days' period.
    """

    def __init__(self, snapshot: Snapshot, segments: Segments, settings: ForecastSettings) -> None:
        grid, calendar = snapshot.grid, Calendar(snapshot.grid.axis, str(settings.every))
        self.snapshot, self.segments, self.today = (
            snapshot,
            segments,
            grid.wall(snapshot.observed) // DAY,
        )
        self.cutoff, now = (
            grid.wall(t) / DAY - self.today for t in (snapshot.cutoff, snapshot.observed)
        )
        self.time = snapshot.click_times(snapshot.train) // grid.tick * grid.tick / DAY - self.today
        last = self.today + math.ceil(self.cutoff + max(snapshot.clock.window, _WEEK)) - 1
        days = np.arange(self.today, int(calendar.stop(np.array(last))))
        self.edges = np.append(now, days + 1 - self.today)
        self._calendar, self._clicked = calendar, snapshot.click_times(snapshot.train) // DAY
        self._converted = self._arrival_days(np.flatnonzero(snapshot.converted))
        self._periods = np.unique(
            calendar.start(np.concatenate([self._clicked, self._converted, days]))
        )
        self.period = self._place(days)
        settings.refuse_more_than_the_limit(segments.count * len(self._periods))
        segment = np.repeat(np.arange(segments.count), len(self._periods))
        self.rows = Rows(segments, segment, calendar, np.tile(self._periods, segments.count))

    def _arrival_days(self, rows: Index) -> Index:
        moments = self.snapshot.conversions(self.snapshot.train[rows], self.snapshot.end)[1]
        return np.maximum(self.snapshot.grid.axis.local(moments) // DAY, self._clicked[rows])

    def _place(self, days: Index) -> Index:
        return np.searchsorted(self._periods, days, side="right") - 1

    def row_of_click(self) -> Index:
        return self.segments.of_click * len(self._periods) + self._place(self._clicked)

    def row_of_conversion(self, rows: Index) -> Index:
        """Of these training rows, which must have converted by the end of the log."""
        place = self._place(self._arrival_days(rows))
        return self.segments.of_click[rows] * len(self._periods) + place

    def by_period(self, daily: Floats) -> Floats:
        """From `(segments, days ahead, ...)` to `(rows, ...)`."""
        totals = np.zeros((len(daily), len(self._periods), *daily.shape[2:]))
        starts = np.unique(self.period, return_index=True)[1]
        totals[:, self.period[starts]] = np.add.reduceat(daily, starts, 1)
        return totals.reshape(-1, *daily.shape[2:])


class ByArrival(Totals):
    """`expected` is from the clicks already made, `future` from the others, and `total` both.

    Attributes:
        volume: The clicks a day that `future` assumes.
    """

    def __init__(
        self, clicks: OpenClicks, layout: Layout, money: Money | None, volume: float | None
    ) -> None:
        self.clicks, self._layout, self.rows, self._money = clicks, layout, layout.rows, money
        snapshot, pending, young = clicks.snapshot, clicks.pending, clicks.rows
        segment, count, edges = layout.segments.of_click, layout.segments.count, layout.edges
        middles = (edges[1:] + edges[:-1]) / 2 - edges[0]
        due = pending.clicks.weight * pending.rate + 1e-300
        speed = sums(segment[young], due * pending.clicks.speed, count)
        speed /= sums(segment[young], due, count) + 1e-300
        delays = Delays(clicks.cohorts, clicks.table, segment, speed)
        self._days = Days.of(clicks.cohorts, middles, np.random.default_rng(5))

        def spread(rows: Index, time: Floats, due: Floats) -> list[Floats]:
            """By segment and day: the conversions, and then their value."""
            daily = [delays.spread(time, segment[rows], due, edges)]
            if money:
                due = due * money.per_conversion(clicks.table.take(rows), segment[rows])
                daily.append(delays.spread(time, segment[rows], due, edges, money.model.growth_at))
            return [each * self._days.factor + 1e-300 for each in daily]

        made = spread(young, layout.time[young], due)
        to_come = sums(segment, clicks.to_come(), count)[:, None]
        made = [each * (to_come / made[0].sum(1, keepdims=True)) for each in made]
        if money:
            # `spread` gives a segment's clicks one speed, but the slow ones have more to come.
            size = money.per_conversion(clicks.table.take(young), segment[young])
            assumed = delays.spread(layout.time[young], segment[young], due * size, edges)
            counted = delays.spread(layout.time[young], segment[young], due, edges)
            worth = sums(segment[young], clicks.to_come()[young] * size, count)
            made[1] *= (worth * counted.sum(1) / (to_come[:, 0] * assumed.sum(1) + 1e-300))[:, None]
        weight = np.ones(len(segment), int) if snapshot.weight is None else snapshot.weight
        future = self._future(weight, volume, spread)
        self._daily = {"expected": made[0], "future": future[0]}
        self._swing = self._volume_variance(weight) * (volume is None)
        self._add_up(weight, [*made[1:], *future[1:]])

    def _add_up(self, weight: np.ndarray, daily_values: list[Floats]) -> None:
        """Sets `seen` and `means`, from the days ahead and what has come."""
        layout, money, snapshot = self._layout, self._money, self.clicks.snapshot
        converted = np.flatnonzero(snapshot.converted)
        row, size = layout.row_of_conversion(converted), len(self.rows)
        kind = int if snapshot.weight is None else float
        self._clicked = with_total(sums(layout.row_of_click(), weight, size).astype(kind))
        seen = with_total(sums(row, weight[converted], size).astype(kind))
        self.seen = {"expected": seen, "future": 0 * seen, "total": seen}
        ahead = {name: with_total(layout.by_period(each)) for name, each in self._daily.items()}
        self.means = {"expected": seen + ahead["expected"], "future": ahead["future"]}
        self.means["total"] = self.means["expected"] + self.means["future"]
        if money:
            self._booked = money.booked(row, size)
            values = [layout.by_period(each) for each in daily_values]
            self._each = [
                v / np.maximum(n[:-1], 1e-300) for v, n in zip(values, ahead.values(), strict=True)
            ]
            self.means["value"] = with_total(self._booked.final + values[0])
            self.means["future_value"] = with_total(values[1])

    def _future(self, weight: np.ndarray, volume: float | None, spread: Spread) -> list[Floats]:
        """`spread` of the latest week's clicks, over and over; of fewer days in a shorter log."""
        layout, clicks = self._layout, self.clicks
        cycle = min(_WEEK, max(round(layout.cutoff - layout.time.min()), 1))
        rows = np.flatnonzero(layout.time >= layout.cutoff - cycle)
        recent = float(weight[rows].sum(dtype=float)) / cycle
        if volume and not recent:
            raise DefcvrError(
                "The log has no click in the week before the cut-off, to show what new clicks are "
                "like. Leave volume out, or set an earlier dataset.as_of."
            )
        self.volume = recent if volume is None else volume
        scored = clicks.scored(rows)
        rate = expit(log_odds(scored.rate) + clicks.cohorts.level().shift(scored.codes))
        due = weight[rows] * rate * self.volume / max(recent, 1e-300)
        shifts = np.arange(cycle, layout.edges[-1] - layout.cutoff + cycle, cycle)
        parts = [spread(rows, layout.time[rows] + shift, due) for shift in shifts]
        return list(np.sum(parts, 0))

    def _volume_variance(self, weight: np.ndarray) -> Floats:
        """Of the log of a later week's clicks over the latest: each segment's, then of all."""
        layout, count = self._layout, self._layout.segments.count
        week = np.ceil((layout.cutoff - layout.time) / _WEEK).astype(np.intp).clip(1) - 1
        weeks = min(round((layout.cutoff - layout.time.min()) // _WEEK), _PAST_WEEKS)
        if weeks < 2:
            return np.full(count + 1, _USUAL_SWING**2)
        inside = week < weeks
        clicks = sums(
            (layout.segments.of_click * weeks + week)[inside], weight[inside], count * weeks
        )
        clicks = np.vstack([clicks.reshape(count, weeks), clicks.reshape(count, weeks).sum(0)])
        # The conversions ahead come from the clicks of about the next two weeks.
        pairs = [(clicks[:, :-lag], clicks[:, lag:]) for lag in range(1, min(weeks, 3))]
        later, earlier = (np.hstack(each) for each in zip(*pairs, strict=True))
        both = (later > 0) & (earlier > 0)
        squares = (np.log((later + 1) / (earlier + 1)).clip(-1, 1) ** 2 * both).sum(1)
        return np.where(both.any(1), squares / both.sum(1).clip(1), _USUAL_SWING**2)

    def _segment_variances(self) -> tuple[Floats, float]:
        """Beyond the common doubts: of each segment's future clicks, and of any one day's count."""
        clicks, segments = self.clicks, self._layout.segments
        variance = np.maximum(self._swing[:-1] - self._swing[-1], 0)
        if clicks.field is None:
            return variance, 0.0
        fit = clicks.cohorts.segments[clicks.field]
        seen = self.seen["expected"][:-1].reshape(segments.count, -1).sum(1) / clicks.unit
        moves = fit.posterior.variances["season"] + fit.own_variance(seen)
        return variance + moves, fit.posterior.variances["day"] + fit.posterior.misfit

    def draws(self) -> Iterator[Columns]:
        layout, clicks, random = self._layout, self.clicks, np.random.default_rng(6)
        days, (lasting, daily) = self._days, self._segment_variances()
        money, segments = self._money and self._money.draws(), layout.segments
        level = days.level_doubt * _lognormal(random, self._swing[-1], (DRAWS,))
        clumps = clicks.cohorts.common.posterior.total_dispersion - 1
        periods = len(self.rows) // segments.count
        size, start = max(_CHUNK // (DRAWS * max(periods, len(layout.edges))), 1), 0

        def means(name: str, part: slice) -> Floats:
            """`(rows, DRAWS)`, with all doubts but that of the total, and chance."""
            mean = self._daily[name][part, :, None] / clicks.unit
            shape = 1 / (daily + clumps / np.maximum(mean, 1e-3) + 1e-9)
            noise = random.gamma(shape, 1 / shape, (*mean.shape[:2], DRAWS))
            return layout.by_period(mean * days.doubt * (noise + 1e-9))

        for chunk in clicks.draws(segments.of_click, segments.count):
            for totals in np.split(chunk, range(size, len(chunk), size)):
                part = slice(start, start := start + len(totals))
                shares = means("expected", part).reshape(len(totals), periods, DRAWS) + 1e-300
                shares = (shares / shares.sum(1, keepdims=True) * (1 - 1e-12)).transpose(0, 2, 1)
                made = random.multinomial(totals.astype(np.int64), shares).transpose(0, 2, 1)
                own = _lognormal(random, lasting[part, None], (len(totals), DRAWS))
                future = random.poisson(means("future", part) * np.repeat(own * level, periods, 0))
                drawn = {"expected": made.reshape(-1, DRAWS) * 1.0, "future": future * 1.0}
                if money:
                    rows = slice(part.start * periods, part.stop * periods)
                    segment = self.rows.segment[rows]
                    drawn["value"], drawn["future_value"] = [
                        money.orders(counts, each[rows] * clicks.unit, segment)
                        for counts, each in zip(drawn.values(), self._each, strict=True)
                    ]
                    drawn["value"] += money.booked(self._booked, rows, segment)
                yield drawn | {"total": drawn["expected"] + drawn["future"]}

    def columns(self) -> Columns:
        columns = {"clicks": self._clicked, "observed": self.seen["expected"]}
        columns |= self.intervals()
        return {name.removeprefix("expected_"): column for name, column in columns.items()}


def _lognormal(
    random: np.random.Generator, variance: Floats | float, shape: tuple[int, ...]
) -> Floats:
    """Of mean 1."""
    return random.lognormal(-variance / 2, variance**0.5, shape)
