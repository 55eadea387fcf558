"""How a whole log moves in time, on three clocks.

    log E[N(t, d)] = log expected(t, d) + click(t) + delay(d; t) + calendar(t - d) + weekday(t - d)

Only the click clock belongs in a bid. Old cohorts tell it from the calendar: if they too went
quiet, the rate did not fall. The usual sizes below are in log rates, and only a start: each is
averaged over by the log's own evidence. Memories are in periods.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from defcvr.cohorts import priors, replay
from defcvr.cohorts.bins import Bins
from defcvr.cohorts.counts import Counts, Triangle
from defcvr.cohorts.inference import SPEED, Posterior, Variances
from defcvr.cohorts.priors import Effect
from defcvr.data.table import Floats, Index, sums

_DETAIL, _SPEED_DETAIL, _DELAY_BINS = 80, 10, 10
"""The latest periods that have a rate, or a speed, each to themselves; and the bins of delays."""
_CALENDAR_MEMORY = 4
"""What the calendar has done for this many horizons (two windows) joins the rate."""
LONGEST_SHOCK = 16
"""In periods. What lasts longer is given to click time, unless it was an outage."""
_SHOCK_DOUBT = 0.35
"""The relative error in a shock's size, as the usual conversions of those days are not known."""
_MOST_DOUBT = 0.5
"""The plain ratio's weight where the model clearly misfits. On real logs 0.5 to 0.7 did best."""
_CLEAR_GAP = 0.65
"""In log rates. On real logs a misfit moved the level by up to 0.5; much more is a real change."""
_FEW_REPLAYS = 2.0
"""A log holds few independent past forecasts. As with Student's t, an interval from their error
must be wider. The factor on its square was chosen on real logs."""


@dataclass(frozen=True)
class Shock:
    """Periods in which all open cohorts converted more or less than usual.

    Attributes:
        start, stop: In days before the end of observation.
        count, usual: The conversions then, and those expected without it.
    """

    start: float
    stop: float
    count: float
    usual: float


def earlier_effect(triangle: Triangle, click: Bins) -> Effect:
    """Frees the rate of the clicks before the training period from that of the others."""
    before = (click.starts >= triangle.earlier) * 1.0
    return Effect("earlier", "click", np.outer(before, before), least=1.5)


class CommonFit:
    """The fit to all clicks together.

    Args:
        start: As in `Posterior`.

    Attributes:
        bins: Of the click clock.
    """

    _STEADY: tuple[str, ...] = "earlier", "weekday"
    """The effects that a replay of the past takes as known."""

    def __init__(self, triangle: Triangle, start: Variances | None = None) -> None:
        self.triangle = triangle
        self.bins = click = triangle.click_bins(_DETAIL)
        self._calendar = calendar = triangle.calendar_bins(_DETAIL)
        speed, delay = triangle.click_bins(_SPEED_DETAIL), triangle.delay_bins(_DELAY_BINS)
        when = triangle.cohort - triangle.delay
        axes = {
            "click": click.of(triangle.cohort),
            SPEED: speed.of(triangle.cohort),
            "delay": delay.of(triangle.delay),
            "calendar": calendar.of(when),
            "weekday": when % triangle.cycle,
        }
        self._within = self._within_bins(axes["click"][:, 0])
        axes |= self._crossed(axes, delay)
        self.counts = counts = Counts.of(triangle, axes, factor=self._within)
        share = sums(counts.index["delay"], counts.expected[0], len(delay))
        shape = np.eye(len(delay)) - share / share.sum()
        # A trend bends over half of the log, and stops at cohorts that have shown half their rate.
        shown = triangle.clicks.curve.quantile(0.5) / triangle.period
        trend = np.maximum(click.middles, max(shown, triangle.row.min() - 1)) / max(len(when), 90)
        effects = [
            Effect("trend", "click", priors.smooth(trend, 0.5), 0.05),
            Effect("base", "click", priors.constant(click), least=3),
            earlier_effect(triangle, click),
            Effect("year", "click", priors.reverting(click, 365), 0.1),
            Effect("season", "click", priors.reverting(click, 40), 0.05),
            Effect("spell", "click", priors.reverting(click, 5), 0.05),
            Effect("noise", "click", priors.independent(click), 0.05),
            # Delays quicken and slow. In young cohorts that must not pass for a level.
            Effect("pace", SPEED, priors.reverting(speed, 30), 0.1),
            Effect("rush", SPEED, priors.reverting(speed, 3), 0.07),
            Effect("shape", "delay", shape @ shape.T, least=0.5),
            Effect("wave", "calendar", priors.reverting(calendar, 7), 0.05),
            Effect("day", "calendar", priors.independent(calendar), 0.05),
            Effect("weekday", "weekday", np.eye(triangle.cycle) - 1 / triangle.cycle, 0.2),
        ]
        # A change of three days is as likely to pass as to last; one of ten days mostly lasts.
        events = [
            priors.steps("step", "click", click, 1 / 1000, 0.6),
            priors.episodes("burst", "click", click, 1 / 100, 1.0, np.inf),
            priors.episodes("shock", "calendar", calendar, 1 / 50, 1.2, LONGEST_SHOCK),
            priors.outages("shock", "calendar", calendar, 1 / 50, LONGEST_SHOCK),
        ]
        self.posterior = Posterior(
            counts, self._adapted(effects, speed, delay), events, start=start
        )

    def _within_bins(self, click: Index) -> Floats | float:
        """Each cohort's factor against the others in its `click` bin."""
        return 1.0

    def _crossed(self, axes: dict[str, Index], delay: Bins) -> dict[str, Index]:
        """Further axes, for the effects that `_adapted` adds."""
        return {}

    def _adapted(self, effects: list[Effect], speed: Bins, delay: Bins) -> list[Effect]:
        return effects

    def _mean(self, *without: str) -> Floats:
        """Of each cell's count, without the named effects and events.

        What has been seen keeps its total.
        """
        return self.posterior.mean(self.posterior.values - self.posterior.part(*without))[0]

    def _shock_means(self) -> list[Floats]:
        """For each event, the cells' means without what it adds to the calendar."""
        fit = self.posterior
        return [fit.mean(fit.values - fit.amounts(event, "shock"))[0] for event in fit.events]

    @cached_property
    def loading(self) -> float:
        """By how much the calendar's ups and downs multiply the rate in the long run.

        Surges and clumps recur, so they count: the largest surge at even odds, and the largest
        clump not at all. Outages do not count.
        """
        seen = self.counts.seen
        age = np.maximum(self._calendar.middles[self.counts.index["calendar"]], 0)
        recency, calm = (
            seen * np.exp(-age / (_CALENDAR_MEMORY * self.triangle.horizon)),
            self._mean("shock"),
        )
        usual = calm @ recency / (self._mean("shock", "wave", "day") @ recency)
        surges = [max(float((self._mean() - mean) @ seen), 0) for mean in self._shock_means()]
        clumps = sums(self.counts.index["calendar"], self.posterior.clumps[0])
        extra = sum(surges) - max(surges) / 2 + clumps.sum() - clumps.max()
        # The fit weighs its cells unequally, so its total may be a little off.
        fitted = (self.counts.count.sum() - clumps.sum()) / (self._mean() @ seen)
        return float(usual * fitted * (1 + extra / (calm @ seen)))

    @cached_property
    def factor(self) -> Floats:
        """For each cell, its mean over what the row model expects."""
        return self._mean() / self.counts.expected[0] * np.where(self.counts.seen, 1, self.loading)

    def entry_factor(self, *without: str) -> Floats:
        """`factor` for each entry of the triangle, without the named effects and events.

        What has been seen keeps its total.
        """
        kept, mean, seen = self._mean(*without), self._mean(), self.counts.seen
        factor = self.factor * kept / mean * (mean @ seen) / (kept @ seen)
        return factor[self.counts.cell] * self._within

    def calendar_profile(self, calendar: Bins) -> Floats:
        """What shocks, waves and clumps add to the calendar, as the mean over these other bins."""
        fit, periods = self.posterior, np.arange(calendar.edges[0], calendar.edges[-1])
        clumps, usual = (
            sums(self.counts.index["calendar"], cells, len(self._calendar))
            for cells in (fit.clumps[0], self._mean())
        )
        added = fit.part("shock", "wave")[0, fit.axes["calendar"]] + np.log1p(clumps / (usual + 1))
        by_period = added[self._calendar.of(periods)]
        return np.add.reduceat(by_period, calendar.starts - periods[0]) / calendar.widths

    def so_far(self) -> Floats:
        """For each click bin, the same of its conversions so far, whatever the clock."""
        counts = self.counts
        due = counts.expected[0] * np.where(counts.seen, 1, 1e-6)
        fitted, due = counts.by_click_bin(np.stack([due * self.factor, due]), len(self.bins))
        return fitted / np.maximum(due, 1e-300)

    @cached_property
    def level(self) -> Floats:
        """For each click bin, the lasting factor on the row model's rate; bin 0 is for bids."""
        fit, bins = self.posterior, self.bins
        due = self.counts.by_click_bin(self.counts.expected[0], len(bins))
        level = np.exp(fit.values - fit.part("noise", "burst"))[0, fit.axes["click"]]
        level *= self.loading * self._mean("shock", "wave", "day", "burst").sum() / (due @ level)
        return level

    def hedged(self, level: Floats, plain: float) -> Floats:
        """A level drawn towards a `plain` one, as far as the model misfits and the two are close.

        Where the counts have patterns that no clock describes, the fit reads them into the young
        cohorts, which hold the least evidence.
        """
        gap = np.log(plain / level)
        doubt = _MOST_DOUBT * self.posterior.lack_of_fit * np.exp(-((gap / _CLEAR_GAP) ** 6) / 2)
        return level * np.exp(doubt * gap)

    @cached_property
    def plain(self) -> float:
        """Conversions over those due so far, with a cohort's weight halved for each window of age.

        Outages are left out, and so are the cohorts of a burst that was as large.
        """
        fit, counts, bins = self.posterior, self.counts, self.bins
        recency = 0.5 ** (bins.middles / (2 * self.triangle.horizon))
        recency *= bins.starts < self.triangle.earlier
        shock, burst = (fit.log_factor(fit.part(name))[0] for name in ("shock", "burst"))
        usual = np.minimum(shock, -np.abs(burst)) > priors.OUTAGE
        cells = recency[counts.index["click"]] * (counts.seen & usual)
        return float((counts.observed[0] @ cells + 1) / (counts.expected[0] @ cells + 1))

    def lasting(self, now: float, ahead: float) -> float:
        """The level `ahead`, held to the share of its change up to `now` that is likely to last."""
        bins = self.bins
        usual = (bins.starts >= replay.RECENT) & (bins.starts < replay.RECENT + replay.USUAL)
        usual &= bins.starts < self.triangle.earlier
        if not (due := self.counts.by_click_bin(self.counts.expected[0], len(bins)) * usual).any():
            return ahead
        base = self.level @ due / due.sum()
        bound = abs(change := np.log(now / base)) * self.persistence(change)
        return float(base * np.exp(np.clip(np.log(ahead / base), -bound, bound)))

    def persistence(self, change: float) -> float:
        """The share of such a change that, by the log's past, holds as long as a bid should."""
        dispersion, horizon = self.posterior.dispersion, self.triangle.horizon
        return replay.persistence(*self._steady, dispersion, horizon, change)

    @cached_property
    def _steady(self) -> tuple[Floats, Floats]:
        """By cohort and delay: the conversions seen, and those due if only outages had happened."""
        fit, triangle, counts = self.posterior, self.triangle, self.counts
        outages = np.minimum(fit.part("shock"), 0)
        expected = fit.mean(fit.part(*self._STEADY) + outages)[0] * counts.seen
        delay = counts.index["delay"]
        expected *= ((sums(delay, counts.observed[0]) + 1e-9) / (sums(delay, expected) + 1e-9))[
            delay
        ]
        expected = triangle.expected * (expected / counts.expected[0])[counts.cell]
        return triangle.observed()[1:], (expected * self._within)[1:]

    def past_error(self) -> float:
        """The variance of the logarithm of a forecast, going by replays of the log's past."""
        return _FEW_REPLAYS * replay.forecast_error(*self._steady, self.posterior.dispersion)

    def shocks(self) -> list[Shock]:
        """Those that surely happened, in the order of time."""
        fit, found = self.posterior, []
        calendar = self.counts.index["calendar"]
        for event, mean in zip(fit.events, self._shock_means(), strict=True):
            if event.chance[fit.is_kind(event, "shock")].sum() > 0.99:
                start, stop = (at[0, 0] - fit.axes["calendar"].start for at in event.span)
                inside = (calendar >= start) & (calendar < stop)
                first, last = self.triangle.days_ago(self._calendar.edges[[stop, start]])
                found.append(Shock(first, last, self.counts.observed[0] @ inside, mean @ inside))
        return sorted(found, key=lambda shock: -shock.start)

    def to_come(
        self, count: int, random: np.random.Generator, past: float
    ) -> tuple[Floats, Floats]:
        """For each click bin, the conversions to come over those that the row model expects.

        Beside them, draws `(count, click bins)` of the factor by which that is off, chance apart.

        Args:
            past: The `past_error`, below which the variance of the draws' total does not go.
        """
        counts, fit = self.counts, self.posterior
        ahead = np.flatnonzero(~counts.seen)
        member = counts.index["click"][ahead, None] == np.arange(len(self.bins))
        due = counts.expected[0, ahead]
        point, total = np.stack([due * self.factor[ahead], due]) @ member + 1e-300
        errors = fit.linear_error(fit.errors(count, random), ahead)[:, 0]
        draws = (due * self.factor[ahead] * np.exp(errors)) @ member
        draws = (draws + 1e-300) / (draws + 1e-300).mean(0)
        # If forecasts in the log's past were further off than these draws, so may this one be.
        draws *= random.lognormal(0, max(past - np.log(draws @ point).var(), 0) ** 0.5, (count, 1))
        # A surge may be new buyers or borrowed from the days ahead, and a lull may be lost or
        # late. Each of those ends gets a third of the draws, and shares between them the rest.
        repaid = random.permutation(np.linspace(-1, 2, count)).clip(0, 1)
        repaid *= random.normal(1, _SHOCK_DOUBT, count)
        left = np.maximum(1 - repaid * self._outstanding() / point.sum(), 0.05)
        return point / total * left.mean(), draws * (left / left.mean())[:, None]

    def _outstanding(self) -> float:
        """The conversions in shocks that would otherwise be still to come; negative for lulls."""
        fit, counts, triangle = self.posterior, self.counts, self.triangle
        expected, when = triangle.expected, triangle.cohort - triangle.delay
        usual = self._mean("shock", "burst", "noise", "wave", "day") / counts.expected[0]
        excess = triangle.observed() - expected * usual[counts.cell]
        excess = sums(when[when >= 0], excess[when >= 0])[: when.shape[1]]
        shocked = np.minimum(fit.chance("shock")[0, fit.axes["calendar"]], 1)
        shocked = shocked[self._calendar.of(np.arange(len(excess)))]
        ongoing, over, share = 0.0, 0.0, None
        for period in np.flatnonzero(shocked > 0.01):
            if period and shocked[period - 1] < 0.5:
                # Of what was still to come when this shock ended, the share that still is.
                pending = expected * (triangle.cohort >= period - 1) * (when < period)
                share = pending[when < 0].sum() / max(pending.sum(), 1e-9)
            if share is None:
                ongoing += shocked[period] * excess[period]
            else:
                over += share * shocked[period] * excess[period]
        # A lull that ended with no backlog was a loss.
        return ongoing + max(over, 0)
