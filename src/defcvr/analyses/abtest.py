"""Which arms of an A/B test convert more in the end, and which only sooner."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pyarrow as pa

from defcvr.analyses import audit_checks
from defcvr.analyses.abtest_arms import Assignment
from defcvr.analyses.abtest_verdicts import FALSE_LIFTS, FALSE_SPEEDS, Verdict
from defcvr.analyses.recorded import Recorded
from defcvr.analyses.result import AnalysisResult
from defcvr.cohorts.arms import Arm, Pair, Sample
from defcvr.cohorts.baseline import Baseline
from defcvr.cohorts.lift import Comparison, Draws, rate_as_control
from defcvr.cohorts.pending import COVERAGE
from defcvr.data.dataset import Source
from defcvr.data.logs import ClickSource
from defcvr.data.pipeline.notes import describe
from defcvr.data.pipeline.snapshot import Snapshot
from defcvr.data.table import Floats
from defcvr.data.times import DAY, in_words
from defcvr.errors import DefcvrError, counted
from defcvr.experiments.inputs import inputs_of
from defcvr.reports.page import Page
from defcvr.reports.tables import Estimate, ReportTable
from defcvr.terminal import one_line

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_DRAWS = 4000
_CLUMPED = 1.5
"""The design effect from which a log without units gets a warning."""
_MOST_TOLD, _MOST_CURVES = 6, 7
"""The arms that get a sentence in the verdict, and a line in the plot of conversions by age."""
_ORDER = "better", "worse", "only_faster", "undecided"
_ASSUMPTIONS = (
    "Arms were assigned at random, and whatever else happened on a day hit them alike. Each arm "
    "is compared with the control on the days that both ran.",
    "The control's remaining conversions come as they did in the history.",
    "An arm differs from the control at long delays much as it does at the delays seen so far. An "
    "offer or a reminder that acts later than the test's age cannot be foreseen.",
    f"If no arm differs, the chance of any verdict is at most {FALSE_LIFTS + FALSE_SPEEDS:.0%}. So "
    f"a verdict needs more evidence than a {COVERAGE:.0%} interval that leaves out 0.",
    "That holds for one look, on a date fixed beforehand. Stopping at the first verdict of a daily "
    "look for four weeks gave a false one in a fifth of synthetic tests.",
)


@dataclass(frozen=True, repr=False)
class ABTest(AnalysisResult):
    """Each arm against the control. docs/abtest.md describes the columns.

    Attributes:
        table: A row per arm, the control first.
        findings: What each arm shows, then the warnings: `kind`, `arm`, `start`, `end`, `message`.
        warnings: Reasons to doubt the result.
        curves: For each arm, ages in days and the share of its clicks that converted by them.
        window: In days.
    """

    command = "abtest"
    files: ClassVar = {"abtest.csv": "table", "findings.json": "findings"}

    table: pa.Table
    findings: list[dict[str, Any]]
    warnings: tuple[str, ...]
    notes: tuple[str, ...]
    curves: list[tuple[Floats, Floats]]
    window: float
    inputs: tuple[Path, ...] = ()

    def _sentences(self) -> list[str]:
        """One for each arm, or for the first few, with those that are decided first."""
        told = sorted(self.findings[: len(self.table) - 1], key=lambda f: _ORDER.index(f["kind"]))
        rest = [f"The table has {counted(len(told) - _MOST_TOLD, 'more arm')}."]
        return [each["message"] for each in told[:_MOST_TOLD]] + rest * (len(told) > _MOST_TOLD)

    def verdict(self) -> str:
        return " ".join(self._sentences())

    def summary(self) -> str:
        lines = map(one_line, [*self._sentences(), *self.warnings, *self.notes])
        return "\n".join([*lines, "", self._arms_table().text()])

    def plot(self) -> "Figure":
        """Each arm's lift with its interval, beside the lift that counting would give."""
        from defcvr.analyses.abtest_plots import lift_plot

        return lift_plot(self.table)

    def page(self) -> Page:
        from defcvr.analyses.abtest_plots import age_plot

        report = Page("A/B test", self.notes[0])
        for sentence in self._sentences():
            report.callout(sentence)
        for warning in self.warnings:
            report.callout(warning, warning=True)
        report.heading("Lift in the final rate")
        report.figure(
            self.plot(),
            f"The bars are {COVERAGE:.0%} intervals. Counting the conversions so far favours an "
            "arm whose buyers come sooner.",
        )
        report.table(self._arms_table())
        report.heading("When the conversions come")
        report.figure(
            age_plot(self.table[:_MOST_CURVES], self.curves, self.window),
            "The lines are measured. The dots are the final rates, at the end of the window."
            + f" Only the first {_MOST_CURVES} arms are drawn." * (len(self.table) > _MOST_CURVES),
        )
        report.heading("What is assumed")
        report.bullets(_ASSUMPTIONS)
        report.heading("What was read")
        report.bullets(self.notes[1:])
        return report

    def _arms_table(self) -> ReportTable:
        def estimate(row: dict[str, Any], name: str) -> Estimate | None:
            if row[name] is None or (name != "cvr" and row["verdict"] == "control"):
                return None
            return Estimate(row[name], interval=(row[f"{name}_lower"], row[f"{name}_upper"]))

        rows = [
            [
                row["arm"],
                row["verdict"],
                *(estimate(row, name) for name in ("lift", "speed", "cvr")),
                row["clicks"],
                row["conversions"],
            ]
            for row in self.table.to_pylist()
        ]
        formats = {"Lift": "+.1%", "Speed": "+.0%", "Final rate": ".2%"}
        formats |= dict.fromkeys(("Clicks", "Converted"), ",.0f")
        note = f"In brackets, {COVERAGE:.0%} intervals. A speed of +100% is half the typical delay."
        return ReportTable(["Arm", "Verdict", *formats], rows, note=note, formats=formats)


def abtest(source: Source, arm: str | None, control: Any, unit: str | None = None) -> ABTest:
    """Compares each value of the column `arm` with the value `control`, as of the cut-off."""
    log = ClickSource.required(source, "An A/B test", [arm, unit])
    if not arm or not isinstance(arm, str):
        raise DefcvrError("Set arm to the column that names each click's arm, and control to one.")
    if not isinstance(unit, str | None):
        raise DefcvrError(f"unit={unit} must name one column, such as the user.")
    opened = log.open()
    snapshot, recorded = opened.snapshot, Recorded.of(opened.snapshot)
    test = Assignment.of(opened, recorded, arm, control, unit)
    (name, first), *others = test.arms.items()
    baseline = Baseline(test.baseline, not all(each.mature for each in test.arms.values()))
    pairs = {label: Pair(first, each) for label, each in others}
    compared = {
        k: Comparison(baseline, pair, _DRAWS) for k, pair in pairs.items() if pair.concurrent
    }
    effect = float(np.median([each.pair.rate_effect for each in compared.values()] or [1]))

    rows, findings, spell = [], [], snapshot.grid.axis.spell
    for label, each in test.arms.items():
        until = None
        if found := compared.get(label):
            verdict, figures = Verdict.of(found, len(others)), (found.rate, found.lift, found.speed)
            if verdict.wait is not None:
                until = spell((snapshot.grid.wall(snapshot.cutoff - 1) // DAY + verdict.wait) * DAY)
        else:
            verdict = Verdict("control" if label == name else "undecided")
            change = Draws.exactly(0.0 if label == name else np.nan)
            figures = rate_as_control(baseline, Sample.whole(each), effect, _DRAWS), change, change
        rows.append(_row(test, label, figures, verdict, until))
        if label != name:
            message = _sentence(rows[-1], name, verdict) if found else _apart(label, name)
            kind = verdict.word.replace(" ", "_")
            findings.append(_finding(kind, message, label, _period(snapshot, test, each)))

    doubts = list(_doubts(recorded, test, compared))
    return ABTest(
        _table(rows),
        findings + doubts,
        tuple(doubt["message"] for doubt in doubts),
        (*_notes(snapshot, test, unit), *describe(snapshot)),
        [_by_age(each) for each in test.arms.values()],
        snapshot.clock.window,
        inputs_of(source),
    )


def _row(
    test: Assignment, label: str, figures: tuple[Draws, ...], verdict: Verdict, until: str | None
) -> dict[str, Any]:
    row: dict[str, Any] = {"arm": label}
    for name, figure in zip(("cvr", "lift", "speed"), figures, strict=True):
        values = figure.value, *figure.bounds
        for end, value in zip(("", "_lower", "_upper"), values, strict=True):
            row[name + end] = None if np.isnan(figure.value) else value
    (clicks, seen), (base_clicks, base_seen) = test.counts[label], next(iter(test.counts.values()))
    naive = seen / clicks / (base_seen / base_clicks) - 1 if base_seen else None
    counts = {"clicks": clicks, "conversions": seen, "naive_lift": naive}
    return row | {"verdict": verdict.word, "until": until} | counts


def _table(rows: list[dict[str, Any]]) -> pa.Table:
    """A column's type does not depend on whether it has any value."""
    types = dict.fromkeys(("arm", "verdict", "until"), pa.string())
    types |= dict.fromkeys(("clicks", "conversions"))
    return pa.table(
        {
            name: pa.array([row[name] for row in rows], types.get(name, pa.float64()))
            for name in rows[0]
        }
    )


def _sentence(row: dict[str, Any], control: str, verdict: Verdict) -> str:
    arm = f"Arm '{row['arm']}'"
    if row["lift"] is None:
        found = "is better" if verdict.word == "better" else "is undecided"
        return f"{arm} {found}: '{control}' has no conversion on their days to measure a lift by."
    lift = (
        f"lift {row['lift']:+.1%} ({COVERAGE:.0%} interval {row['lift_lower']:+.1%} to "
        f"{row['lift_upper']:+.1%})"
    )
    if verdict.word in ("better", "worse"):
        return f"{arm} is {verdict.word} than '{control}': {lift}."
    if verdict.word == "only faster":
        return (
            f"{arm} is only faster than '{control}'. Its buyers come {1 + row['speed']:.2f} times "
            f"as fast, but no gain shows in the end: {lift}."
        )
    if verdict.size is None:
        return f"{arm} is undecided: {lift}. Any lift is too small to wait for."
    if verdict.ended and row["until"] is None:
        return f"{arm} is undecided: {lift}. The test has ended, so waiting will not settle it."
    if row["until"] is None:
        return (
            f"{arm} is undecided: {lift}. With the last week's traffic, a year more would not "
            f"show a lift of {verdict.size:.0%}."
        )
    return (
        f"{arm} is undecided until about {row['until']}: {lift}. By then, with the last week's "
        f"traffic, a lift of {verdict.size:.0%} should show."
    )


def _apart(label: str, control: str) -> str:
    return f"Arm '{label}' is undecided: it has no day in common with '{control}'."


def _finding(
    kind: str, message: str, arm: str | None = None, period: tuple[Any, Any] = (None, None)
) -> dict[str, Any]:
    return {"kind": kind, "arm": arm, "start": period[0], "end": period[1], "message": message}


def _period(snapshot: Snapshot, test: Assignment, arm: Arm) -> tuple[str | None, str | None]:
    """The dates of an arm's first and last clicks, if the log has dates."""
    days = test.first_day + int(arm.day.min()), test.first_day + int(arm.day.max())
    first, last = (snapshot.grid.axis.date(day * DAY) for day in days)
    return first, last


def _doubts(
    recorded: Recorded, test: Assignment, compared: dict[str, Comparison]
) -> Iterator[dict[str, Any]]:
    snapshot = recorded.snapshot
    if note := recorded.note():
        yield _finding("late_start", note)
    if any(each.unmeasured for each in compared.values()):
        yield _finding(
            "short_follow_up",
            f"The log does not show how many conversions come late in the window of "
            f"{in_words(snapshot.window)}, so the intervals are wide. Add the clicks from before "
            "the test, with an empty arm, or wait until the test is as old as the window.",
        )
    elif young := [each.timing.reach for each in compared.values() if each.young]:
        yield _finding(
            "young_test",
            f"Most conversions take longer than the {in_words(min(young) * DAY)} for which the "
            "youngest arm has run, so a lead may be borrowed from later buyers. The intervals "
            "allow for that.",
        )
    effect = max((each.pair.rate_effect for each in compared.values()), default=1.0)
    if test.unit is None and effect > _CLUMPED:
        yield _finding(
            "clumps",
            "Conversions vary more than those of separate people would, so the intervals are up "
            f"to {effect**0.5:.1f} times as wide. If users have several rows, set unit to the "
            "column that names them.",
        )
    for label, each in compared.items():
        if share := each.pair.uneven_share():
            yield _finding(
                "uneven_split",
                f"Arm '{label}' has {share:.1%} of the {'units' if test.unit else 'clicks'} that "
                "it and the control got on their common days. If the split was meant to be even, "
                "some were lost or misassigned, and the lift cannot be trusted.",
                label,
            )
    for check in (audit_checks.late_feed, audit_checks.stray_times, audit_checks.short_window):
        for found in check(snapshot):
            yield _finding(found.kind, str(found), period=(found.start, found.end))


def _notes(snapshot: Snapshot, test: Assignment, named: str | None) -> Iterator[str]:
    """The first is the page's subtitle."""
    days = 0, max(int(each.day.max()) for each in test.arms.values())
    first, last = (snapshot.grid.axis.spell((test.first_day + day) * DAY) for day in days)
    clicks = sum(count for count, _ in test.counts.values())
    yield f"{clicks:,.0f} clicks in {len(test.arms)} arms, from {first} to {last}."
    yield f"History, which shows only the delay: {counted(test.history, 'row')}."
    if test.unit is None:
        yield "No unit was named, so each click is taken to have been assigned on its own."
    elif named is None:
        yield f"Took '{test.unit}' as the unit, since each of its values keeps to one arm."
    else:
        yield f"Rows with the same '{test.unit}' count as one unit."


def _by_age(arm: Arm) -> tuple[Floats, Floats]:
    ages = np.linspace(0, arm.curve.follow_up, 121)
    rate = arm.weight @ arm.converted / max(float(arm.weight @ arm.arrived), 1e-300)
    return ages, rate * arm.curve.arrived(ages)
