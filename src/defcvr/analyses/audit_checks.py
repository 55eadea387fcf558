"""The things that an audit looks for. Each check yields findings, and none on a sound log."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from defcvr.data.curve import DelayCurve
from defcvr.data.logs.axis import DAY, HOUR, NEVER, in_words
from defcvr.data.logs.cut import Cut, counted
from defcvr.data.logs.parsed import factorize
from defcvr.data.table import Flags, Floats, Index

_FEW_CONVERSIONS = 30
_UNSEEN_SHARE = 0.1
"""The share of conversions that may rest on the extrapolated tail of the delay curve."""
_OUTAGE_LEVEL = 0.02
"""The share of conversions that is supposed to get through while tracking is down."""
_EVIDENCE = 15.0
"""The log-likelihood ratio that a finding needs: chance gives it about once in 3 million tries."""
_MOST_GAPS = 5
_LEAK_PURITY = 0.95
_EFFECTIVE_SHARE = 0.2
_UNCOVERED_SHARE = 0.05


@dataclass(frozen=True)
class Finding:
    """Something wrong with a log.

    Attributes:
        kind: `impossible_rows`, `keys`, `stray_times`, `few_conversions`, `tracking_gap`,
            `short_follow_up`, `leak` or `poor_overlap`.
    """

    kind: str
    problem: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.problem} {self.remedy}"


@dataclass(frozen=True)
class Arrivals:
    """Conversions per calendar day from day `first`: recorded, and expected at a steady rate."""

    first: int
    recorded: Index
    expected: Floats

    @classmethod
    def of(cls, cut: Cut, curve: DelayCurve) -> "Arrivals":
        clicks, step = cut.click_times(cut.train), max(cut.tick, HOUR)
        conversions = cut.conversion_times(cut.train)
        first = int(clicks.min()) // DAY
        end = min(cut.wall(cut.cutoff), max(int(clicks.max()) + cut.window, conversions.max()) + 1)
        steps = -((first * DAY - end) // step)
        clicked = np.bincount((clicks - first * DAY) // step, minlength=steps)
        chances = np.diff(curve.arrived(np.arange(steps + 1) * (step / DAY)))
        size = 1 << (2 * len(clicked)).bit_length()
        due = np.fft.irfft(np.fft.rfft(clicked, size) * np.fft.rfft(chances, size))[:steps]
        due[-1] *= (end - first * DAY) / step - (steps - 1)
        expected = np.bincount(np.arange(steps) * step // DAY, np.maximum(due, 0)).astype(float)
        expected *= (~np.isnan(cut.delay)).sum() / max(expected.sum(), 1e-9)
        days = np.clip(conversions // DAY - first, 0, len(expected) - 1)
        recorded = np.bincount(days, minlength=len(expected))
        if len(expected) >= 21:  # A business that closes at weekends has no gap there.
            weekday = np.arange(len(expected)) % 7
            shares = [np.bincount(weekday, n) / max(n.sum(), 1e-9) for n in (recorded, expected)]
            expected *= np.minimum(shares[0] / np.maximum(shares[1], 1e-9), 7)[weekday]
        return cls(first, recorded, expected)

    def gaps(self) -> list[range]:
        """The runs of days that an outage explains far better than chance, in time order."""
        scores = (1 - _OUTAGE_LEVEL) * self.expected + math.log(_OUTAGE_LEVEL) * self.recorded
        # A busy day ends a run however much evidence came before it; a stray conversion does not.
        busy = (scores < 0) & (self.recorded > 2)
        runs, start, total, best, stop = [], 0, 0.0, 0.0, 0
        for day, score in enumerate([*np.where(busy, -np.inf, scores).tolist(), -math.inf]):
            total += score
            if total > best:
                best, stop = total, day + 1
            if total <= 0 or total < best - _EVIDENCE:
                if best > _EVIDENCE:
                    runs.append(range(start, stop))
                start, total, best = day + 1, 0.0, 0.0
        return runs


def impossible_rows(cut: Cut) -> Iterator[Finding]:
    for fault in cut.faults:
        yield Finding("impossible_rows", f"The log has {fault.problem}", fault.remedy)
    if count := cut.counts["repeated_keys"]:
        yield Finding(
            "keys",
            f"The key '{cut.log.layout.key}' repeats in {counted(count, 'click')}.",
            "Only the earliest click of each key is used; check that the key names one click.",
        )
    if count := cut.counts["conversions_without_click"]:
        yield Finding(
            "keys",
            f"The log has {counted(count, 'conversion')} without a click.",
            "That is harmless if their clicks came before the log begins; else check the keys.",
        )


def stray_times(cut: Cut) -> Iterator[Finding]:
    """Placeholders such as 1970-01-01, and typing errors that would set the default cut-off."""
    days = np.concatenate([cut.click_times(cut.train), cut.conversion_times(cut.train)]) // DAY
    counts = np.bincount(days - days.min())
    low, high = np.searchsorted(np.cumsum(counts), np.array([0.01, 0.99]) * len(days))
    margin = max(2 * (high - low), 2 * cut.window // DAY, 90)
    used = np.flatnonzero(counts)
    stray = used[(used < low - margin) | (used > high + margin)]
    if len(stray):
        yield Finding(
            "stray_times",
            f"The log has {counted(int(counts[stray].sum()), 'time')} far from all the others, "
            f"such as {cut.log.axis.spell(int(days.min() + stray[-1]) * DAY)}.",
            "Mend them, or set dataset.as_of: by default the latest time is the cut-off.",
        )


def follow_up(cut: Cut, curve: DelayCurve | None) -> Iterator[Finding]:
    seen = int((~np.isnan(cut.delay)).sum())
    if curve is None or seen < _FEW_CONVERSIONS:
        yield Finding(
            "few_conversions",
            f"The log has {counted(seen, 'conversion')} within the window, too few to measure "
            "the rate or the delay.",
            f"Check the column '{cut.log.layout.conversion_time}' and dataset.window.",
        )
    elif (unseen := 1 - float(curve.arrived(curve.follow_up))) > _UNSEEN_SHARE:
        yield Finding(
            "short_follow_up",
            f"Too little follow-up to identify the rate: the delay is measured for only "
            f"{in_words(curve.follow_up * DAY)} of a window of {in_words(cut.window)}, and "
            f"conversions were still arriving then. About {unseen:.0%} of the corrected rate is "
            "extrapolated.",
            "Use a longer log or a shorter dataset.window.",
        )
    elif curve.times[-1] <= cut.clock.resolution < cut.clock.window:
        yield Finding(
            "short_follow_up",
            f"Too little follow-up to identify the rate: the log spans {in_words(cut.tick)}, so "
            "it shows nothing of the delay.",
            "Use a longer log.",
        )


def tracking_gaps(cut: Cut, arrivals: Arrivals) -> Iterator[Finding]:
    def when(days: range) -> str:
        first, last = (cut.log.axis.spell((arrivals.first + d) * DAY) for d in (days[0], days[-1]))
        return f"from {first} to {last}" if len(days) > 1 else f"on {first}"

    gaps = arrivals.gaps()
    worst = sorted(gaps, key=lambda gap: -arrivals.expected[gap].sum())[:_MOST_GAPS]
    for gap in (gap for gap in gaps if gap in worst):
        recorded = arrivals.recorded[gap]
        bounds = np.concatenate([[-1], np.flatnonzero(recorded), [len(gap)]])
        longest = int(np.diff(bounds).argmax())
        silent = gap[bounds[longest] + 1 : bounds[longest + 1]]
        parts = [f"no conversion {when(silent)}"] if silent else []
        if recorded.any():
            parts.append(f"only {counted(int(recorded.sum()), 'conversion')} {when(gap)}")
        yield Finding(
            "tracking_gap",
            f"A gap in conversion tracking: {', and '.join(parts)}, where the clicks lead one to "
            f"expect about {arrivals.expected[gap].sum():,.0f}.",
            "Unless business was closed, clicks from that time wrongly look unconverted: leave "
            "them out, for example with dataset.train_period.",
        )
    if len(gaps) > len(worst):
        yield Finding(
            "tracking_gap",
            f"The log has {counted(len(gaps) - len(worst), 'smaller gap')} besides.",
            "Conversions may be uploaded in batches and stamped with the time of the upload.",
        )


def leaks(cut: Cut) -> Iterator[Finding]:
    log, remedy = cut.log, "It is not known at click time; remove it from the features."
    for name in log.facts["leaks"]:
        problem = f"The feature '{name}' leaks the label: it is a column of the conversions."
        yield Finding("leak", problem, remedy)
    # A leaking cell is filled in by any conversion, also one after the cut-off or the window.
    converted = log.conversion[cut.train] != NEVER
    if converted.all() or not converted.any():
        return
    for name in log.layout.features:
        if name in log.layout.categorical:
            values = factorize(log.text(name))[0][cut.train]
            empty = values < 0
        else:
            values = log.number(name)[cut.train]
            empty = np.isnan(values)
        # If nearly all unconverted rows hold one placeholder, such as 0, it is their median.
        others = values[~converted]
        usual = np.median(others[:: len(others) // 1000 + 1])
        signs = {"is filled in": ~empty, "is empty": empty, "varies": ~empty & (values != usual)}
        for sign, rows in signs.items():
            if _only_converted(rows, converted):
                yield Finding(
                    "leak",
                    f"The feature '{name}' leaks the label: it {sign} only for converted rows "
                    f"({converted[rows].mean():.0%} of those {rows.sum():,} converted, against "
                    f"{converted[~rows].mean():.1%} of the rest).",
                    remedy,
                )
                break
        log.shelf.release()


def _only_converted(rows: Flags, converted: Flags) -> bool:
    count, hits = np.count_nonzero(rows), np.count_nonzero(rows & converted)
    rate = np.count_nonzero(converted) / len(converted)
    if not count or hits < _LEAK_PURITY * count or hits <= rate * count:
        return False
    purity = hits / count
    evidence = hits * math.log(purity / rate)
    if hits < count:
        evidence += (count - hits) * math.log((1 - purity) / (1 - rate))
    return bool(evidence > _EVIDENCE)


def effective_share(propensity: Floats) -> float:
    """The effective sample size of the weights 1 / propensity, as a share of the rows."""
    weights = 1 / propensity.astype(np.float64)
    return float(weights.mean() ** 2 / np.square(weights).mean())


def overlap(cut: Cut) -> Iterator[Finding]:
    if (name := cut.log.layout.propensity) is None:
        return
    propensity = cut.log.number(name)
    clicked, unclicked = propensity[cut.train], propensity[cut.unclicked]
    if (share := effective_share(clicked)) < _EFFECTIVE_SHARE:
        yield Finding(
            "poor_overlap",
            f"Poor propensity overlap: '{name}' goes down to {clicked.min():.2g}, and weighting by "
            f"it leaves the worth of {share * len(clicked):,.0f} of {len(clicked):,} rows.",
            "Clip the propensities, or use a self-normalised or doubly robust correction.",
        )
    below = np.count_nonzero(unclicked < clicked.min()) / (len(clicked) + len(unclicked))
    if below > _UNCOVERED_SHARE and below * len(clicked) > _EVIDENCE:
        yield Finding(
            "poor_overlap",
            f"Poor propensity overlap: {below:.0%} of the displays have a lower '{name}' than any "
            "that was clicked.",
            "No weighting can recover their rate; treat predictions for them as extrapolation.",
        )
