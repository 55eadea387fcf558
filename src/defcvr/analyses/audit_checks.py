"""The things that an audit looks for. Each check yields findings, and none on a sound log."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from defcvr.analyses.arrivals import EVIDENCE, Arrivals
from defcvr.cohorts.model import CohortModel
from defcvr.data.curve import DelayCurve
from defcvr.data.logs.counts import CountsSnapshot
from defcvr.data.pipeline.faults import never_remedy
from defcvr.data.pipeline.filters import choices
from defcvr.data.pipeline.snapshot import Snapshot
from defcvr.data.table import Flags, Index
from defcvr.data.times import DAY, in_words
from defcvr.data.weights import effective_share
from defcvr.errors import counted
from defcvr.terminal import one_line

_FEW_CONVERSIONS = 30
"""With fewer, chance alone moves the rate by a fifth."""
_UNSEEN_SHARE = 0.1
"""The share of conversions that may rest on the extrapolated tail of the delay curve."""
_LATE_SHARE = 0.2
"""The share of the conversions that may come after the window."""
_SURGE = 1.5
"""How many times the usual conversions make a surge."""
_MOST_GAPS = 5
_BACKFILL_SHARE = 0.05
"""From this share of the reports on, one late batch decides how long reports seem to take."""
_LEAK_PURITY = 0.95
"""The share of converted rows from which a kind of cell gives the label away."""
_EFFECTIVE_SHARE, _UNCOVERED_SHARE = 0.2, 0.05
"""Overlap is poor if weights leave less of the rows, or more displays lie below all clicks."""


@dataclass(frozen=True)
class Finding:
    """Something wrong with a log.

    Attributes:
        kind: `impossible_rows`, `keys`, `wrong_rows`, `backfill`, `stray_times`, `few_conversions`,
            `tracking_gap`, `surge`, `short_follow_up`, `short_window`, `leak` or `poor_overlap`.
        start, end: The first and the last day that it concerns, as ISO dates, if it has any.
    """

    kind: str
    problem: str
    remedy: str
    start: str | None = None
    end: str | None = None

    def __str__(self) -> str:
        return one_line(f"{self.problem} {self.remedy}")


def findings(
    snapshot: Snapshot, cohorts: CohortModel | None, arrivals: Arrivals | None
) -> tuple[Finding, ...]:
    """All of them. `cohorts` and `arrivals` are None if the log has no conversion."""
    if cohorts and cohorts.nominal:  # Without clicks, a quiet month is no gap in tracking.
        arrivals = None
    return (
        *impossible_rows(snapshot),
        *(() if isinstance(snapshot, CountsSnapshot) else misread_roles(snapshot)),
        *leaks(snapshot),
        *stray_times(snapshot),
        *late_feed(snapshot),
        *(tracking_gaps(snapshot, arrivals) if arrivals else ()),
        *(surges(snapshot, cohorts) if cohorts else ()),
        *follow_up(snapshot, cohorts.clicks.curve if cohorts else None),
        *short_window(snapshot),
        *overlap(snapshot),
    )


def warnings(snapshot: Snapshot, cohorts: CohortModel | None) -> tuple[str, ...]:
    """The findings that bear on a model or a forecast, apart from those that the notes give."""
    noted = {*impossible_rows(snapshot), *late_feed(snapshot)}
    found = findings(snapshot, cohorts, Arrivals.of(snapshot, cohorts) if cohorts else None)
    return tuple(str(finding) for finding in found if finding not in noted)


def impossible_rows(snapshot: Snapshot) -> Iterator[Finding]:
    for fault in snapshot.faults:
        yield Finding("impossible_rows", f"The log has {fault.problem}", fault.remedy)
    if count := snapshot.counts["repeated_keys"]:
        yield Finding(
            "keys",
            f"The key '{snapshot.events.roles.key}' repeats in {counted(count, 'click')}.",
            "Only the earliest click of each key is used. If the key names a user, set "
            "dataset.attribution=last_click or first_click.",
        )
    if count := snapshot.counts["conversions_without_click"]:
        yield Finding(
            "keys",
            f"The log has {counted(count, 'conversion')} without a click.",
            "That is harmless if their clicks came before the log begins; else check the keys.",
        )


def misread_roles(snapshot: Snapshot) -> Iterator[Finding]:
    """Signs that rows or times are not what the settings take them for."""
    yield from _mixed_events(snapshot)
    yield from _false_conversions(snapshot)
    if snapshot.events.roles.report_time:
        yield from _backfill(snapshot)


def _mixed_events(snapshot: Snapshot) -> Iterator[Finding]:
    events = snapshot.events
    for name, value in events.roles.conversions_where.items():
        if not (events.roles.shares_time and events.has(name)):
            continue
        column = events.text(name)
        kinds = column.take(snapshot.train).unique()
        is_mixed = len(kinds) > 1 and name not in events.roles.clicks_where
        if is_mixed and any(column.dictionary.index(v).as_py() >= 0 for v in choices(value)):
            named = ", ".join(sorted(str(kind) for kind in kinds.to_pylist())[:5])
            yield Finding(
                "wrong_rows",
                f"Rows with several values of '{name}' count as clicks: {named}.",
                f"If only one of them is a click, name it in dataset.where.{name}.",
            )


def _false_conversions(snapshot: Snapshot) -> Iterator[Finding]:
    """If every click has one, however late, some are placeholders, or a filter chose them."""
    events, roles, rows = snapshot.events, snapshot.events.roles, snapshot.train
    if len(rows) < _FEW_CONVERSIONS or not events.ever_converted()[rows].all():
        return
    own, times = (np.asarray(events.conversions[name]) for name in ("row", "time"))
    beyond = times - events.click_time[own] > snapshot.window
    yield Finding(
        "wrong_rows",
        f"Every click has a conversion in '{roles.conversion_time}'.",
        (beyond.mean() > 0.5 and never_remedy(events, own[beyond], times[beyond]))
        or "Keep the unconverted clicks in the log. Name a status such as won in "
        "dataset.conversions_where, not in dataset.where, and list a value that means never in "
        "dataset.missing.",
    )


def _backfill(snapshot: Snapshot) -> Iterator[Finding]:
    """Old conversions that were loaded at once make all reports look slow."""
    events, rows = snapshot.events, snapshot.train
    which, reports = snapshot.conversions(rows, snapshot.observed)
    if len(which) < _FEW_CONVERSIONS:
        return
    lags = reports - events.click_time[rows[which]] - snapshot.delays(rows, snapshot.observed)[1]
    days, day = np.unique(events.axis.local(reports) // DAY, return_inverse=True)
    batch = day == np.bincount(day, lags).argmax()
    usual = 0 if batch.all() else np.median(lags[~batch])
    # Weekly or monthly batches are all about as late as each other, and pass.
    if batch.mean() > _BACKFILL_SHARE and (lag := np.median(lags[batch])) > 3 * usual + 7 * DAY:
        first = int(days[day[batch][0]])
        yield Finding(
            "backfill",
            f"{batch.mean():.0%} of the conversions were reported "
            f"{_when(snapshot, range(first, first + 1))}, typically {in_words(lag)} late.",
            "If that was a backfill or the time of export, too many may be expected still to come. "
            f"Empty '{events.roles.report_time}' in those rows, or leave out dataset.report_time.",
            *_dates(snapshot, first, first),
        )


def stray_times(snapshot: Snapshot) -> Iterator[Finding]:
    """Placeholders such as 1970-01-01, and typing errors such as 2099."""
    grid, days = snapshot.grid, snapshot.click_times(snapshot.train) // DAY
    counts = np.bincount(days - days.min())
    low, high = np.searchsorted(np.cumsum(counts), np.array([0.01, 0.99]) * len(days))
    margin = max(2 * (high - low), 2 * snapshot.window // DAY, 90)
    if early := int(counts[: max(low - margin, 0)].sum()):
        period = grid.wall(snapshot.observed) // DAY - days.min() - low + margin
        yield Finding(
            "stray_times",
            f"The log has {counted(early, 'click')} long before all the others, such as "
            f"{grid.axis.spell(int(days.min()) * DAY)}.",
            f"Mend them, or leave them out with dataset.train_period={period}d.",
            *_dates(snapshot, int(days.min()), int(days[days < days.min() + low - margin].max())),
        )
    if len(strays := snapshot.strays):
        yield Finding(
            "stray_times",
            f"The log has {counted(snapshot.stray_count, 'time')} long after all the others, "
            f"such as {grid.spell(int(strays.max()))}.",
            "They are set aside. Mend any that stand for real clicks or conversions.",
            *_dates(snapshot, *(grid.wall(int(at)) // DAY for at in (strays.min(), strays.max()))),
        )


def late_feed(snapshot: Snapshot) -> Iterator[Finding]:
    if snapshot.stall and snapshot.stall.due > EVIDENCE:
        yield Finding(
            "tracking_gap",
            f"Conversions stop at {snapshot.grid.spell(snapshot.observed)}, "
            f"{in_words(snapshot.cutoff - snapshot.observed)} before the cut-off, though about "
            f"{snapshot.stall.due:,.0f} more were due.",
            "Observation is taken to end there. Export the conversions again for fresher results.",
            *_dates(
                snapshot,
                *(snapshot.grid.wall(at) // DAY for at in (snapshot.observed, snapshot.cutoff - 1)),
            ),
        )


def surges(snapshot: Snapshot, cohorts: CohortModel) -> Iterator[Finding]:
    end, half_day = snapshot.grid.wall(snapshot.observed), DAY // 2
    for shock in cohorts.common.shocks():
        if shock.count > _SURGE * shock.usual:
            first, last = end - round(shock.start * DAY), end - round(shock.stop * DAY)
            days = range(
                (first + half_day) // DAY, max(last - half_day, first + half_day) // DAY + 1
            )
            yield Finding(
                "surge",
                f"A surge {_when(snapshot, days)}: {shock.count / shock.usual:.1f} times the usual "
                "conversions, from old clicks as well as new.",
                "It may be a sale or a backlog. method=auto and forecasts do not take it for a "
                "higher rate; other methods do.",
                *_dates(snapshot, days[0], days[-1]),
            )


def _dates(snapshot: Snapshot, *days: int) -> list[str | None]:
    return [snapshot.grid.axis.date(day * DAY) for day in days]


def _when(snapshot: Snapshot, days: range) -> str:
    first, last = (snapshot.grid.axis.spell(day * DAY) for day in (days[0], days[-1]))
    return f"from {first} to {last}" if len(days) > 1 else f"on {first}"


def late_share(snapshot: Snapshot) -> float:
    """Of the conversions seen, those after the window."""
    rows, delays = snapshot.delays(snapshot.train, snapshot.observed)
    weight = np.ones(len(rows)) if snapshot.weight is None else snapshot.weight[rows]
    return float(weight @ (delays > snapshot.window)) / max(float(weight.sum()), 1e-300)


def short_window(snapshot: Snapshot) -> Iterator[Finding]:
    delays = snapshot.delays(snapshot.train, snapshot.observed)[1]
    if (share := late_share(snapshot)) > _LATE_SHARE and len(delays) >= _FEW_CONVERSIONS:
        yield Finding(
            "short_window",
            f"The window of {in_words(snapshot.window)} cuts off much of the delay: {share:.0%} of "
            "the conversions seen came later, and are not counted.",
            f"If they should be, dataset.window={math.ceil(np.quantile(delays, 0.95) / DAY)}d "
            "holds 95% of them.",
        )


def follow_up(snapshot: Snapshot, curve: DelayCurve | None) -> Iterator[Finding]:
    seen = int(snapshot.converted.sum())
    if isinstance(snapshot, CountsSnapshot) and snapshot.weight is not None:
        seen = round(float(snapshot.weight @ snapshot.converted))
    if curve is None or seen < _FEW_CONVERSIONS:
        yield Finding(
            "few_conversions",
            f"The log has {counted(seen, 'conversion')} within the window, too few to measure "
            "the rate or the delay.",
            f"Check the column '{snapshot.events.roles.conversion_time}' and dataset.window.",
        )
    elif (unseen := 1 - float(curve.arrived(curve.follow_up))) > _UNSEEN_SHARE:
        yield Finding(
            "short_follow_up",
            f"Too little follow-up to identify the rate: the delay is measured for only "
            f"{in_words(curve.follow_up * DAY)} of a window of {in_words(snapshot.window)}, and "
            f"conversions were still arriving then. About {unseen:.0%} of the corrected rate is "
            "extrapolated.",
            "Use a longer log or a shorter dataset.window.",
        )
    elif curve.times[-1] <= snapshot.clock.resolution < snapshot.clock.window:
        yield Finding(
            "short_follow_up",
            "Too little follow-up to identify the rate: the log spans "
            f"{in_words(snapshot.grid.tick)}, so it shows nothing of the delay.",
            "Use a longer log.",
        )


def tracking_gaps(snapshot: Snapshot, arrivals: Arrivals) -> Iterator[Finding]:
    def when(days: range) -> str:
        return _when(snapshot, range(arrivals.first + days.start, arrivals.first + days.stop))

    def remedy(gap: range) -> str:
        """Clicks up to the gap's end lost conversions in it; nothing before its start did."""
        start = snapshot.grid.axis.setting((arrivals.first + gap.start) * DAY)
        before, after = arrivals.recorded[: gap.start].sum(), arrivals.recorded[gap.stop :].sum()
        if gap.stop == len(arrivals.recorded):
            return f"If the conversions are behind, set dataset.observed_until={start}."
        days = snapshot.grid.wall(snapshot.observed) // DAY - arrivals.first - gap.stop
        setting = f"train_period={days}d" if after > before and days > 0 else f"as_of={start}"
        return (
            "Unless business was closed, clicks from that time wrongly look unconverted. "
            f"method=auto allows for that; for other methods, set dataset.{setting}."
        )

    gaps = arrivals.gaps()
    worst = sorted(gaps, key=lambda gap: -arrivals.expected[gap].sum())[:_MOST_GAPS]
    for gap in sorted(worst, key=lambda gap: gap.start):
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
            *_dates(snapshot, arrivals.first + gap[0], arrivals.first + gap[-1]),
        )
    if len(gaps) > len(worst):
        yield Finding(
            "tracking_gap",
            f"The log has {counted(len(gaps) - len(worst), 'smaller gap')} besides.",
            "Conversions may be uploaded in batches and stamped with the time of the upload.",
        )


def leaks(snapshot: Snapshot) -> Iterator[Finding]:
    events, remedy = snapshot.events, "It is not known at click time; remove it from the features."
    for name in events.leaks:
        problem = f"The feature '{name}' leaks the label: it is a column of the conversions."
        yield Finding("leak", problem, remedy)
    # A leaking cell is filled in by any conversion, also one after the cut-off or the window.
    converted = events.ever_converted()[snapshot.train]
    # Counts have a row for each delay, so nearly all rows of a large segment are converted.
    if converted.all() or not converted.any() or isinstance(snapshot, CountsSnapshot):
        return
    others = np.flatnonzero(~converted)
    others = others[:: len(others) // 1000 + 1].copy()  # A view would keep them all.
    for name in events.roles.features:
        for sign, rows in _signs(snapshot, name, others).items():
            if _only_converted(rows, converted):
                yield Finding(
                    "leak",
                    f"The feature '{name}' leaks the label: it {sign} only for converted rows "
                    f"({converted[rows].mean():.0%} of those {rows.sum():,} converted, against "
                    f"{converted[~rows].mean():.1%} of the rest).",
                    remedy,
                )
                break


def _signs(snapshot: Snapshot, name: str, others: Index) -> dict[str, Flags]:
    """The training rows with each kind of cell in a feature. `others` are some unconverted ones."""
    events = snapshot.events
    if name in events.roles.categorical:
        values = np.asarray(events.text(name).indices.fill_null(-1))
    else:
        values = events.number(name)
    events.release()
    empty = values < 0 if name in events.roles.categorical else np.isnan(values)
    # If nearly all unconverted rows hold one placeholder, such as 0, it is their median.
    varies = values != np.median(values[snapshot.train[others]])
    empty, varies = empty[snapshot.train], varies[snapshot.train]
    return {"is filled in": ~empty, "is empty": empty, "varies": ~empty & varies}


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


def overlap(snapshot: Snapshot) -> Iterator[Finding]:
    if (name := snapshot.events.roles.propensity) is None:
        return
    propensity = snapshot.events.number(name)
    clicked, unclicked = propensity[snapshot.train], propensity[snapshot.unclicked]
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
