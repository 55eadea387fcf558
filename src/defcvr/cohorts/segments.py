"""How the values of one column move apart from the whole log.

Each segment has the common fit's counts, times a level, a speed and shocks of its own. Their sizes
are shared among the segments, so a small one borrows from the rest.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from defcvr.cohorts import priors
from defcvr.cohorts.clicks import Clicks, hastened
from defcvr.cohorts.common import LONGEST_SHOCK, CommonFit, earlier_effect
from defcvr.cohorts.counts import Counts
from defcvr.cohorts.inference import SPEED, Posterior, Variances
from defcvr.cohorts.launches import Established, Launch
from defcvr.cohorts.priors import Effect, Events
from defcvr.data.table import Floats, Index, sums

_DETAIL, _SPEED_DETAIL, _DELAY_BINS = 18, 3, 4
"""As in `common`, but coarser: a segment has fewer conversions to go by."""
_MOST_SEGMENTS, _LEAST_DUE = 60, 15
"""Only the values with the most conversions due, and at least 15, are segments of their own."""
_CHANGES = "step", "burst", "spell", "pace", "rush", "shape", "wave"
_LARGE = 100
"""Conversions from which a segment's own total is trusted as much as its fit."""
_SLIGHT_SHOCK = 0.1
"""A sale hits fast and slow segments most unequally, so periods with a larger shock say little."""
_STEP_RATE, _STEP_SIZE = 1 / 1000, 0.6
_SPEED_ODDS, _SPEED_SIZE = 0.05, 1.5
"""That a segment is much faster or slower than the row model has it, and by how much."""


def _largest(clicks: Clicks, value: Index) -> Index:
    due = sums(value, clicks.due * ~clicks.earlier)
    order = np.argsort(-due, kind="stable")[:_MOST_SEGMENTS]
    return np.sort(order[due[order] >= _LEAST_DUE])


def _segment_of(value: Index, values: Index) -> Index:
    """The position in `values`, or else one past it: all other values form a last segment."""
    segment = np.full(max(int(value.max(initial=0)), int(values.max(initial=0))) + 1, len(values))
    segment[values] = np.arange(len(values))
    return segment[value]


class Evidence(NamedTuple):
    """The log Bayes factors that some segments have steps, or speeds, of their own."""

    steps: float
    speeds: float


class Screening:
    """A quick test of whether a field's values have changed, to spare most fields a fit."""

    def __init__(self, common: CommonFit) -> None:
        triangle, self.dispersion = common.triangle, common.posterior.dispersion
        self.clicks = clicks = triangle.clicks
        self.bins = triangle.click_bins(_DETAIL)
        self.bin = self.bins.of(triangle.row - 1)
        self.seen = clicks.weight * clicks.converted * ~clicks.earlier
        self.due = clicks.weight * clicks.chance * ~clicks.earlier
        totals = [sums(self.bin, part, len(self.bins)) + 1 for part in (self.seen, self.due)]
        self.due *= (totals[0] / totals[1])[self.bin]
        # Given that a conversion has come, the share due by its delay is uniform.
        rows, middle = clicks.converted, clicks.curve.clock.resolution / 2
        then, now = (
            clicks.arrived(time[rows], clicks.speed[rows])
            for time in (clicks.delay + middle, clicks.elapsed)
        )
        early = -then / np.maximum(now, 1e-12)
        self.early = early - np.average(early, weights=clicks.weight[rows])

    def evidence(self, value: Index) -> Evidence:
        """By score tests."""
        clicks, bins = self.clicks, len(self.bins)
        values = _largest(clicks, value)
        if not len(values) or (value == value[0]).all():
            return Evidence(-np.inf, -np.inf)
        segment, count = _segment_of(value, values), len(values) + 1
        seen, due = (
            sums(segment * bins + self.bin, part, count * bins).reshape(count, bins)[:-1]
            for part in (self.seen, self.due)
        )
        due *= (seen.sum(1, keepdims=True) + 0.5) / (due.sum(1, keepdims=True) + 0.5)
        pearson = ((seen - due) ** 2 / (due + 1)).sum() / max((due / (due + 1)).sum(), 1)
        dispersion = max(self.dispersion, pearson)
        recent, total = due.cumsum(1), due.sum(1, keepdims=True) + 1e-12
        score = (seen - due).cumsum(1) / dispersion
        steps = priors.log_bayes_factor(
            score, recent * (1 - recent / total) / dispersion, _STEP_SIZE
        )

        weight, owner = clicks.weight[clicks.converted], segment[clicks.converted]
        score, information = (
            2 * sums(owner, weight * part, count)[:-1] / dispersion
            for part in (self.early, 2 * self.early**2)
        )
        speeds = priors.log_bayes_factor(score, information, _SPEED_SIZE)
        odds = _STEP_RATE * np.minimum(self.bins.widths, 100)
        return Evidence(_among(steps, odds), _among(speeds[:, None], np.array([_SPEED_ODDS])))


def _among(evidence: Floats, odds: Floats) -> float:
    """The log Bayes factor that some segments had an event, from those `(segments, events)`."""
    change = np.logaddexp.reduce(evidence + np.log(odds), 1)
    # Events may be rarer in this field than in most.
    return max(
        float((np.logaddexp(0, change + np.log(often)) - np.log1p(often * odds.sum())).sum())
        for often in (1, 0.1, 0.01)
    )


def _curvature(counts: Counts, bins: int) -> Floats:
    """The kernel of changes to the delay's shape that leave its total and its speed alone."""
    due, delay = counts.expected.sum(0), counts.index["delay"]
    share = sums(delay, due, bins) + 1e-12
    middle = sums(delay, (counts.expected * counts.quantiles.mean(0)).sum(0), bins) / share
    fixed = np.column_stack([np.ones(bins), middle])
    free = np.eye(bins) - fixed @ np.linalg.pinv(fixed * share[:, None] ** 0.5) * share**0.5
    return free @ free.T


class SegmentFit:
    """The fit to one column's values.

    Args:
        value: Each click's value in that column, as a code.
        modelled: Whether the row model knows the column. Its rate for each value then stands, as
            far as the value has not changed and its speed was right.
        apart: Whether the segments have changed apart. The common changes are then left out,
            since one large segment may have caused them.
        start: As in `Posterior`.

    Attributes:
        values: Those that are segments of their own, in order.
        bins: Of the click clock.
    """

    def __init__(
        self,
        common: CommonFit,
        value: Index,
        modelled: bool,
        apart: bool,
        start: Variances | None = None,
    ) -> None:
        self.common, triangle = common, common.triangle
        self.values = _largest(triangle.clicks, value)
        segment = self.segment_of(value)
        self.bins = click = triangle.click_bins(_DETAIL)
        calendar, speed = triangle.calendar_bins(_DETAIL), triangle.click_bins(_SPEED_DETAIL)
        delay = triangle.delay_bins(_DELAY_BINS)
        axes = {
            "click": click.of(triangle.cohort),
            SPEED: speed.of(triangle.cohort),
            "calendar": calendar.of(triangle.cohort - triangle.delay),
            "delay": delay.of(triangle.delay),
        }
        factor = common.entry_factor(*_CHANGES) if apart else common.entry_factor()
        counts = Counts.of(triangle, axes, segment, factor)
        trust = (1 + (common.calendar_profile(calendar) / _SLIGHT_SHOCK) ** 2) ** -2
        spreads, self._centre = (0.0, 0.0), np.zeros((len(counts.expected), 1))
        if modelled:
            rates, speeds = self._means(segment)
            spreads = max(float(rates.std()), 0.1), float(speeds.std())
            self._centre = (rates.mean() - rates)[:, None]
            counts = self._calibrated(counts, segment, spreads[0])
        self.counts = counts
        whole = np.array([0]), np.array([len(speed)]), np.array([_SPEED_ODDS])
        effects = [
            Effect("base", "click", priors.constant(click), 0.0 if modelled else 0.2, spreads[0]),
            earlier_effect(triangle, click),
            Effect("season", "click", priors.reverting(click, 40), 0.05),
            Effect("noise", "click", priors.independent(click), 0.05),
            Effect("speed", SPEED, priors.constant(speed), 0.2, spreads[1]),
            Effect("shape", "delay", _curvature(counts, len(delay)), 0.15),
            Effect("pace", SPEED, priors.reverting(speed, 30), 0.07),
            Effect("day", "calendar", priors.independent(calendar), 0.05),
        ]
        events = [
            priors.steps("step", "click", click, _STEP_RATE, _STEP_SIZE),
            priors.episodes("burst", "click", click, 1 / 200, 1.0, np.inf),
            priors.episodes("shock", "calendar", calendar, 1 / 200, 1.2, LONGEST_SHOCK),
            Events("speed", SPEED, *whole, _SPEED_SIZE),
        ]
        fit = Posterior(counts, effects, events, trust[counts.index["calendar"]], start)
        self.posterior = fit
        # What the segment's own shape does to its total belongs to its rate. So does what the fit
        # has missed of a large total, as it weighs its cells unequally.
        shaped = fit.mean(fit.part("shape", "speed", "pace")).sum(1) / counts.expected.sum(1)
        seen, fitted = (counts.observed - fit.clumps).sum(1), fit.mean(fit.values) @ counts.seen
        self._offset = self._centre + np.log(shaped * (seen + _LARGE) / (fitted + _LARGE))[:, None]
        self._launches = self._fit_launches(segment)
        self._speed = self._matching_speeds(segment)

    def _fit_launches(self, segment: Index) -> dict[int, Launch]:
        """For the segments too new for this fit, whose rate it then replaces."""
        clicks = self.common.triangle.clicks
        established = Established(clicks, segment, self.common.posterior.dispersion)
        if not len(established.medians):
            return {}
        young = established.young[established.young < len(self.values)]
        launches = {int(number): established.launch(segment == number) for number in young}
        due = self.counts.by_click_bin(self.counts.expected, len(self.bins))
        level = self._log_level()
        common = self.common.level[self.common.bins.of(self.common.triangle.row - 1)]
        for number, launch in launches.items():
            mean = np.average(level[number], weights=due[number])
            rows = segment == number  # Its factor is a mean over these, so the common one must be.
            shared = np.average(common[rows], weights=clicks.due[rows])
            self._offset[number] += np.log(launch.factor / shared) - mean
        return launches

    def _log_level(self, *without: str) -> Floats:
        fit = self.posterior
        return (fit.values - fit.part("noise", *without))[:, fit.axes["click"]] + self._offset

    def _matching_speeds(self, segment: Index) -> Floats:
        """For each segment, the rise in speed that leaves as much to come as its own shape does."""
        fit, counts, clicks = self.posterior, self.counts, self.common.triangle.clicks
        ahead = ~counts.seen
        shaped = fit.mean(fit.part("shape", "speed", "pace"))
        factor = (shaped @ ahead / shaped.sum(1)) / (
            counts.expected @ ahead / counts.expected.sum(1) + 1e-300
        )
        rows = np.flatnonzero(clicks.elapsed < clicks.curve.times[-1])
        arrived = clicks.arrived(clicks.elapsed[rows], clicks.speed[rows])
        rises = np.linspace(8, -8, 33)
        left = np.transpose(
            [
                sums(segment[rows], clicks.due[rows] * (1 - hastened(arrived, rise)), len(factor))
                for rise in rises
            ]
        )
        target = factor * left[:, len(rises) // 2]
        for number, launch in self._launches.items():
            target[number] = launch.belief @ launch.to_come / launch.factor
        return np.array(
            [
                np.interp(own, each, rises) if each[-1] > each[0] else 0.0
                for own, each in zip(target, left, strict=True)
            ]
        )

    def segment_of(self, value: Index) -> Index:
        return _segment_of(value, self.values)

    def _means(self, segment: Index) -> tuple[Floats, Floats]:
        """Each segment's mean log rate and mean speed in the row model."""
        clicks = self.common.triangle.clicks
        weight = np.maximum(sums(segment, clicks.weight), 1e-300)
        rate, speed = (
            sums(segment, clicks.weight * part) / weight
            for part in (np.log(clicks.rate), clicks.speed)
        )
        return rate, speed

    def _calibrated(self, counts: Counts, segment: Index, spread: float) -> Counts:
        """Moves each segment's prior from its own rate in the row model to that of all segments.

        So a new campaign with few conversions may be slow, and need not be poor. What is expected
        is scaled so that the row model's rate is still the best fit, as long as its speed is right.
        """
        triangle = self.common.triangle
        clicks, age = triangle.clicks, self.bins.of(triangle.row - 1)
        seen, due = (clicks.weight * ~clicks.earlier * x for x in (clicks.converted, clicks.chance))
        due *= ((sums(age, seen) + 1) / (sums(age, due) + 1))[age]
        pull = self._centre[:, 0] * self.common.posterior.dispersion / spread**2
        seen, due = sums(segment, seen), sums(segment, due)
        ratio = (np.maximum(seen + pull, seen / 2) + 0.5) / (due + 0.5)
        return replace(counts, expected=counts.expected * ratio[:, None] * np.exp(self._centre))

    def level(self) -> Floats:
        """`(segments, click bins)`: the lasting factor on the rate. Bin 0 is for bids."""
        level = self._log_level("burst")
        due = self.counts.by_click_bin(self.counts.expected, len(self.bins))
        due = due * (self.bins.starts < self.common.triangle.earlier) + 1e-300
        usual = (level * due).sum(1) / due.sum(1)
        change = level[:, 0] - usual
        level[:, 0] = usual + change * [self.common.persistence(each) for each in change]
        return np.exp(level)

    def adjustments(self, value: Index, elapsed: Floats) -> tuple[Floats, Floats]:
        """For any clicks: the factor on their rates, with bursts, and the rise in their speed."""
        segment, age = self._place(value, elapsed)
        return np.exp(self._log_level())[segment, age], self._speed[segment]

    def movement(self, value: Index, elapsed: Floats) -> Floats:
        """For any clicks: their segment's rate then, over its mean rate so far."""
        counts, level = self.counts, np.exp(self._log_level())
        due = counts.by_click_bin(counts.expected * counts.seen, len(self.bins))
        return (level / np.average(level, 1, due + 1e-300, keepdims=True))[
            self._place(value, elapsed)
        ]

    def _place(self, value: Index, elapsed: Floats) -> tuple[Index, Index]:
        """Each click's segment and click bin."""
        segment = np.minimum(self.segment_of(value), len(self._offset) - 1)
        return segment, self.bins.of(self.common.triangle.row_of(elapsed) - 1)

    def doubts(self, count: int, random: np.random.Generator) -> Floats:
        """Factors of mean 1 on the conversions to come, as `(count, segments, click bins)`."""
        fit, counts = self.posterior, self.counts
        errors, mean = fit.errors(count, random), fit.mean(fit.values)
        ahead = np.flatnonzero(~counts.seen)
        member = counts.index["click"][ahead, None] == np.arange(len(self.bins))
        # Each sum's logarithm is taken as linear in the errors, which keeps its tails in bounds.
        error = (mean[:, ahead] * fit.linear_error(errors, ahead)) @ member
        error /= mean[:, ahead] @ member + 1e-300
        # What all segments share is the common fit's doubt.
        seen = (mean @ counts.seen)[:, None]
        error -= (error * seen / seen.sum()).sum(1, keepdims=True)
        draws = np.exp(error.clip(-2, 2))
        for number, launch in self._launches.items():
            draws[:, number] = random.choice(launch.to_come, (count, 1), p=launch.belief) + 1e-9
        return draws / draws.mean(0)

    def own_variance(self, seen: Floats) -> Floats:
        """Of the log rate of a value too small to be fitted, with `seen` conversions due so far."""
        prior = sum(self.posterior.variances[name] for name in ("base", "season", "speed"))
        return 1 / (1 / (prior + 1e-6) + seen / self.posterior.dispersion)
