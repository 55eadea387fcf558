"""The things that an audit looks for. Each check yields findings, and none on a sound log."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from defcvr.analyses.arrivals import EVIDENCE, Arrivals
from defcvr.cohorts import CohortModel
from defcvr.data.curve import DelayCurve
from defcvr.data.logs.cut import Cut, counted
from defcvr.data.logs.parsed import factorize
from defcvr.data.table import Flags, Floats
from defcvr.data.times import DAY, NEVER, in_words
from defcvr.data.weights import effective_rows

_FEW_CONVERSIONS = 30
_UNSEEN_SHARE = 0.1
"""The share of conversions that may rest on the extrapolated tail of the delay curve."""
_LATE_SHARE = 0.2
"""The share of the conversions that may come after the window."""
_SURGE = 1.5
"""How many times the usual conversions make a surge."""
_MOST_GAPS = 5
_LEAK_PURITY = 0.95
_EFFECTIVE_SHARE = 0.2
_UNCOVERED_SHARE = 0.05


@dataclass(frozen=True)
class Finding:
    """Something wrong with a log.

    Attributes:
        kind: `impossible_rows`, `keys`, `stray_times`, `few_conversions`, `tracking_gap`,
            `surge`, `short_follow_up`, `short_window`, `leak` or `poor_overlap`.
    """

    kind: str
    problem: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.problem} {self.remedy}"


def findings(cut: Cut, cohorts: CohortModel | None) -> tuple[Finding, ...]:
    """All of them. `cohorts` is None if the log has no conversion."""
    curve = cohorts.clicks.curve if cohorts else None
    return (
        *impossible_rows(cut),
        *leaks(cut),
        *stray_times(cut),
        *late_feed(cut),
        *(tracking_gaps(cut, Arrivals.of(cut, cohorts)) if cohorts else ()),
        *(surges(cut, cohorts) if cohorts else ()),
        *follow_up(cut, curve),
        *short_window(cut),
        *overlap(cut),
    )


def warnings(cut: Cut, cohorts: CohortModel | None) -> tuple[str, ...]:
    """The findings that bear on a model or a forecast, apart from those that the cut describes."""
    described = {*impossible_rows(cut), *late_feed(cut)}
    return tuple(str(finding) for finding in findings(cut, cohorts) if finding not in described)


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
    """Placeholders such as 1970-01-01, and typing errors such as 2099."""
    days = cut.click_times(cut.train) // DAY
    counts = np.bincount(days - days.min())
    low, high = np.searchsorted(np.cumsum(counts), np.array([0.01, 0.99]) * len(days))
    margin = max(2 * (high - low), 2 * cut.window // DAY, 90)
    if early := int(counts[: max(low - margin, 0)].sum()):
        yield Finding(
            "stray_times",
            f"The log has {counted(early, 'click')} long before all the others, such as "
            f"{cut.log.axis.spell(int(days.min()) * DAY)}.",
            "Mend them, or leave them out with "
            f"dataset.train_period={cut.wall(cut.observed) // DAY - days.min() - low + margin}d.",
        )
    if len(cut.strays):
        yield Finding(
            "stray_times",
            f"The log has {counted(len(cut.strays), 'time')} long after all the others, such as "
            f"{cut.spell(int(cut.strays.max()))}.",
            "They are set aside. Mend any that stand for real clicks or conversions.",
        )


def late_feed(cut: Cut) -> Iterator[Finding]:
    if cut.silence and cut.silence.due > EVIDENCE:
        yield Finding(
            "tracking_gap",
            f"Conversions stop at {cut.spell(cut.observed)}, "
            f"{in_words(cut.cutoff - cut.observed)} before the cut-off, though about "
            f"{cut.silence.due:,.0f} more were due.",
            "Observation is taken to end there. Export the conversions again for fresher results.",
        )


def surges(cut: Cut, cohorts: CohortModel) -> Iterator[Finding]:
    end, half_day = cut.wall(cut.observed), DAY // 2
    for shock in cohorts.common.shocks():
        if shock.count > _SURGE * shock.usual:
            first, last = end - round(shock.start * DAY), end - round(shock.stop * DAY)
            days = range(
                (first + half_day) // DAY, max(last - half_day, first + half_day) // DAY + 1
            )
            yield Finding(
                "surge",
                f"A surge {_when(cut, days)}: {shock.count / shock.usual:.1f} times the usual "
                "conversions, from old clicks as well as new.",
                "It may be a sale or a backlog. method=auto and forecasts do not take it for a "
                "higher rate; other methods do.",
            )


def _when(cut: Cut, days: range) -> str:
    first, last = (cut.log.axis.spell(day * DAY) for day in (days[0], days[-1]))
    return f"from {first} to {last}" if len(days) > 1 else f"on {first}"


def late_share(cut: Cut) -> float:
    """Of the conversions seen, those after the window."""
    rows, delays = cut.seen_delays()
    weight = np.ones(len(rows)) if cut.weight is None else cut.weight[rows]
    return float(weight @ (delays > cut.window) / max(weight.sum(), 1e-300))


def short_window(cut: Cut) -> Iterator[Finding]:
    delays = cut.seen_delays()[1]
    if (share := late_share(cut)) > _LATE_SHARE and len(delays) >= _FEW_CONVERSIONS:
        yield Finding(
            "short_window",
            f"The window of {in_words(cut.window)} cuts off much of the delay: {share:.0%} of the "
            "conversions seen came later, and are not counted.",
            f"If they should be, dataset.window={math.ceil(np.quantile(delays, 0.95) / DAY)}d "
            "holds 95% of them.",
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
        return _when(cut, range(arrivals.first + days.start, arrivals.first + days.stop))

    def remedy(gap: range) -> str:
        """Clicks up to the gap's end lost conversions in it; nothing before its start did."""
        start = cut.log.axis.setting((arrivals.first + gap.start) * DAY)
        before, after = arrivals.recorded[: gap.start].sum(), arrivals.recorded[gap.stop :].sum()
        if gap.stop == len(arrivals.recorded):
            return f"If the conversions are behind, set dataset.observed_until={start}."
        days = cut.wall(cut.observed) // DAY - arrivals.first - gap.stop
        setting = f"train_period={days}d" if after > before and days > 0 else f"as_of={start}"
        return (
            "Unless business was closed, clicks from that time wrongly look unconverted. "
            f"method=auto allows for that; for other methods, set dataset.{setting}."
        )

    gaps = arrivals.gaps()
    worst = sorted(gaps, key=lambda gap: -arrivals.expected[gap].sum())[:_MOST_GAPS]
    for gap in (gap for gap in gaps if gap in worst):
        recorded = arrivals.recorded[gap]
        bounds = np.concatenate([[-1], np.flatnonzero(recorded), [len(gap)]])
        longest = int(np.diff(bounds).argmax())
        silent = gap[bounds[longest] + 1 : bounds[longest + 1]]
        parts = [f"no conversion {when(silent)}"] if silent else []
        if recorded.any():
            parts.append(f"only {counted(round(recorded.sum()), 'conversion')} {when(gap)}")
        yield Finding(
            "tracking_gap",
            f"A gap in conversion tracking: {', and '.join(parts)}, where the clicks lead one to "
            f"expect about {arrivals.expected[gap].sum():,.0f}.",
            remedy(gap),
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
    return bool(evidence > EVIDENCE)


def effective_share(propensity: Floats) -> float:
    """The effective sample size of the weights 1 / propensity, as a share of the rows."""
    return effective_rows(1 / propensity.astype(np.float64)) / len(propensity)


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
    if below > _UNCOVERED_SHARE and below * len(clicked) > EVIDENCE:
        yield Finding(
            "poor_overlap",
            f"Poor propensity overlap: {below:.0%} of the displays have a lower '{name}' than any "
            "that was clicked.",
            "No weighting can recover their rate; treat predictions for them as extrapolation.",
        )
