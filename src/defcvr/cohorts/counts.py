"""From clicks to counts: conversions by segment, click period, delay and calendar period.

A cohort is the clicks of one period. Periods are counted back from the end of observation, so
period 0 is the latest, and negative ones lie ahead. A conversion of cohort `t` that comes `d`
periods later falls in the calendar period `t - d`.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from defcvr.cohorts.bins import Bins
from defcvr.cohorts.clicks import SPEEDS, Clicks
from defcvr.data.table import Flags, Floats, Index, sums

_HOUR = 1 / 24
_MOST_DELAYS, _MOST_COHORTS = 400, 3000
"""They bound the table of cohorts by delays at about a million entries."""
_PHASES = 24
"""Parts of a period, within which clicks count as made at the same moment."""
_LEAST_HORIZON = 14


class Triangle:
    """Conversions by cohort and delay: the run-off triangle, and what is due in each entry.

    Row `t + 1` is cohort `t`. Row 0 holds the clicks made after the end of observation.

    Attributes:
        period: In days. It is a day, unless the log is shorter than a week or delays take years.
        cycle: The periods in a week, or in a day if they are hours.
        horizon: The periods for which a bid should hold: half a window, and at least 14.
        earlier: The latest cohort before the training period; if none, one past the oldest.
        row: Each click's row.
        column: The delay, in periods, of each click that has converted.
        cohort, delay: Of each entry.
        expected: `(rows, delays)`, seen or still to come.
    """

    def __init__(self, clicks: Clicks) -> None:
        self.clicks, clock, longest = clicks, clicks.curve.clock, clicks.curve.times[-1]
        # If every label has long been final, the log is seen as of when the last became so.
        self.idle = math.floor(max(clicks.elapsed.min() - longest, 0))
        # A stray click in 1970 must not stretch the axis.
        span = np.quantile(clicks.elapsed[:: len(clicks.elapsed) // 50_000 + 1], 0.998) - self.idle
        hourly = span < 7 and clock.resolution <= _HOUR and longest <= 4 * _MOST_DELAYS * _HOUR
        self.period = _HOUR if hourly else math.ceil(longest / _MOST_DELAYS)
        self.cycle = 24 if hourly else 7
        self.horizon = int(max(_LEAST_HORIZON, min(clock.window, 365) / 2 / max(self.period, 1)))

        delays = math.ceil(longest / self.period) + 1
        self._oldest = max(min(math.ceil(span / self.period), _MOST_COHORTS), delays)
        self.row = self.row_of(clicks.elapsed)
        rows, seen = int(self.row.max()) + 1, clicks.converted
        self.earlier = int(self.row.min(where=clicks.earlier, initial=rows + 1)) - 1
        cohort = self._periods_ago(clicks.elapsed)
        calendar = np.maximum(self._periods_ago((clicks.elapsed - clicks.delay)[seen]), 0)
        self.column = np.clip(cohort[seen] - calendar, 0, delays - 1)
        self.cohort, self.delay = np.indices((rows, delays))
        self.cohort -= 1

        phase = np.clip((clicks.elapsed - self.idle) / self.period - cohort, 1e-6, 1)
        part = np.ceil(phase * _PHASES).astype(np.intp) - 1
        phases = sums(part, phase, _PHASES) / np.maximum(sums(part, None, _PHASES), 1)
        times = (phases[:, None] + np.arange(-1, delays)) * self.period
        due = clicks.by_speed(self.row * _PHASES + part, rows * _PHASES).reshape(rows, _PHASES, -1)
        # Clicks of one phase and one speed share their delays. Most such kinds do not occur.
        begun, self._speed = np.nonzero(due.any(0))
        shares = clicks.arrived(times[begun], SPEEDS[self._speed, None])
        self._due = due[:, begun, self._speed]
        self._steps = [np.maximum(np.diff(shares**power / power), 0) for power in (1, 2, 3)]
        self.expected = self._due @ self._steps[0]

    def moments(self, speed: int | None = None) -> Iterator[Floats]:
        """Of the clicks of one of the `SPEEDS`, or of all: what is expected in each entry, and that
        times the mean, and the mean square, of the share that is due by the entry's delays."""
        kinds = slice(None) if speed is None else self._speed == speed
        return (self._due[:, kinds] @ steps[kinds] for steps in self._steps)

    def _periods_ago(self, days: Floats) -> Index:
        """Of something that happened `days` before the end of observation."""
        before = days - (self.idle + self.clicks.curve.clock.resolution / 2)
        return np.maximum(np.ceil(before / self.period), 0).astype(np.intp) - 1

    def row_of(self, elapsed: Floats) -> Index:
        """The oldest clicks are folded onto one cycle of cohorts, and keep their weekday."""
        cohort = self._periods_ago(elapsed)
        return 1 + np.minimum(cohort, self._oldest + (cohort - self._oldest) % self.cycle)

    def days_ago(self, periods: Floats | Index) -> Floats:
        return np.maximum(periods * self.period + self.idle, 0.0)

    def observed(self) -> Floats:
        """`(rows, delays)`."""
        seen, (rows, delays) = self.clicks.converted, self.cohort.shape
        entry = self.row[seen] * delays + self.column
        return sums(entry, self.clicks.weight[seen], rows * delays).reshape(rows, delays)

    def click_bins(self, detail: float) -> Bins:
        """Bin 0 is the clicks ahead. No bin straddles the start of the training period."""
        edges = Bins.widening(0, len(self.cohort) - 1, detail).edges[1:]
        if self.earlier < edges[-1]:
            edges = np.union1d(edges, [max(self.earlier, 0)])
        return Bins(np.append(-self.horizon, edges))

    def calendar_bins(self, detail: float) -> Bins:
        cohorts, delays = self.cohort.shape
        return Bins.widening(-delays, cohorts - 1, detail)

    def delay_bins(self, count: int) -> Bins:
        """About `count` of equal shares, split further where delays double and follow-up ends."""
        shares = self.expected.sum(0).cumsum()
        even = np.searchsorted(shares, np.arange(1, count) / count * shares[-1]) + 1
        edges = np.union1d(even, 2 ** np.arange(11))
        measured = min(len(self.cohort) - 1, len(shares))
        return Bins(np.unique([0, *edges[edges < measured], measured, len(shares)]))


@dataclass(frozen=True)
class Counts:
    """A triangle for each segment, with the entries that no effect tells apart merged into cells.

    Attributes:
        cell: The cell of each entry of the triangle.
        index: For each axis, each cell's position on it.
        seen: Which cells lie before the end of observation.
        expected: `(segments, cells)`.
        quantiles: `(2, segments, cells)`: the shares due before and after a cell's delays.
        place: For each entry of each segment that has conversions: its cell, counted through all
            segments.
        count, share: Its conversions, and its share of what is expected in that cell.
    """

    cell: Index
    index: dict[str, Index]
    seen: Flags
    expected: Floats
    quantiles: Floats
    place: Index
    count: Floats
    share: Floats

    @classmethod
    def of(
        cls,
        triangle: Triangle,
        axes: dict[str, Index],
        segment: Index | None = None,
        factor: Floats | float = 1.0,
    ) -> "Counts":
        """Tabulates the clicks.

        Args:
            axes: Each entry's position on each axis, among them `click` and `calendar`.
            segment: Each click's, numbered from 0.
            factor: Multiplies what is expected in each entry.
        """
        clicks, seen = triangle.clicks, triangle.cohort >= triangle.delay
        keys: list[Index] = [seen.astype(np.intp), *axes.values()]
        key = np.ravel_multi_index(keys, [int(each.max()) + 1 for each in keys]).ravel()
        cells, cell = np.unique(key, return_inverse=True)
        first = np.empty(len(cells), np.intp)
        first[cell] = np.arange(len(cell))
        index, size = {name: at.ravel()[first] for name, at in axes.items()}, len(first)

        segment = np.zeros(len(triangle.row), np.intp) if segment is None else segment
        segments, bins = int(segment.max()) + 1, int(axes["click"].max()) + 1

        def moments(speed: int | None) -> Floats:
            entries = triangle.moments(speed)
            return np.array([[sums(cell, (each * factor).ravel(), size)] for each in entries])

        if segments == 1:
            totals = moments(None)
        else:  # A cell's due conversions are shared among the segments as its click bin's are.
            due = clicks.by_speed(segment * bins + axes["click"][triangle.row, 0], segments * bins)
            due = due.reshape(segments, bins, -1)
            share = due / np.maximum(due.sum(0), 1e-300)
            totals = np.zeros((3, segments, size))
            for speed in np.flatnonzero(due.any((0, 1))).tolist():
                totals += share[:, index["click"], speed] * moments(speed)
        expected = totals[0] + 1e-12
        # Within a cell, the share due is taken as uniform, with the same mean and variance.
        middle = totals[1] / expected
        half = np.sqrt(3 * np.maximum(totals[2] / expected - middle**2, 0))

        converted = clicks.converted
        where = segment[converted], triangle.row[converted], triangle.column
        entry = np.ravel_multi_index(where, (segments, *seen.shape))
        entry, which = np.unique(entry, return_inverse=True)
        owner, entry = np.divmod(entry, seen.size)
        part = (triangle.expected * factor).ravel() + 1e-12
        return cls(
            cell.reshape(seen.shape),
            index,
            seen.ravel()[first],
            expected,
            np.clip([middle - half, middle + half], 0, 1),
            owner * size + cell[entry],
            sums(which, clicks.weight[converted]),
            part[entry] / sums(cell, part)[cell[entry]],
        )

    def by_cell(self, counts: Floats) -> Floats:
        """Adds up one number for each of `place`, to `(segments, cells)`."""
        return sums(self.place, counts, self.expected.size).reshape(self.expected.shape)

    @cached_property
    def observed(self) -> Floats:
        return self.by_cell(self.count)

    def by_click_bin(self, cells: Floats, bins: int) -> Floats:
        """Adds up values `(..., cells)`, to `(..., bins)`."""
        totals = [
            sums(self.index["click"], row, bins) for row in cells.reshape(-1, cells.shape[-1])
        ]
        return np.reshape(totals, (*cells.shape[:-1], bins))
