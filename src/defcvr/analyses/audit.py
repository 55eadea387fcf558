"""How much the delay misleads in a click log, and what else is wrong with it."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pyarrow as pa

from defcvr.analyses import audit_checks as checks
from defcvr.analyses.arrivals import Arrivals
from defcvr.analyses.audit_checks import Finding
from defcvr.analyses.open_clicks import OpenClicks, featureless_cohorts, featureless_table
from defcvr.analyses.result import AnalysisResult
from defcvr.data.curve import DelayCurve
from defcvr.data.dataset import Loader, Source
from defcvr.data.logs import ClickLog, ClickSource
from defcvr.data.pipeline.notes import describe
from defcvr.data.pipeline.snapshot import Snapshot
from defcvr.data.pipeline.views import numbered
from defcvr.data.table import Floats, sums
from defcvr.data.times import DAY, TimeAxis, in_words
from defcvr.data.weights import effective_share
from defcvr.errors import DefcvrError, counted
from defcvr.experiments.inputs import inputs_of
from defcvr.reports.page import Page
from defcvr.reports.tables import ReportTable
from defcvr.terminal import one_line

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_RECENT_DAYS = 14


@dataclass(frozen=True, repr=False)
class Audit(AnalysisResult):
    """What `audit` found.

    Attributes:
        figures: Flat, as in `metrics.json`; docs/audit.md lists them.
        curve: None if there is no conversion, like `arrivals`.
        by_day: A row per click day: `date`, `day` (on `axis`), `clicks`, `conversions`, `arrived`
            (the share of conversions that should have been seen), `raw_cvr`, and `corrected_cvr`
            with its bounds `corrected_lower` and `corrected_upper`.
        notes: Sentences on what was read and what was set aside.
    """

    command = "audit"
    files: ClassVar = {
        "metrics.json": "figures",
        "by_day.csv": "table",
        "findings.json": "findings_json",
    }

    figures: dict[str, float]
    curve: DelayCurve | None
    by_day: pa.Table
    arrivals: Arrivals | None
    findings: tuple[Finding, ...]
    notes: tuple[str, ...]
    axis: TimeAxis
    inputs: tuple[Path, ...] = ()

    @property
    def table(self) -> pa.Table:
        """`by_day` without `day`, which only `axis` can read."""
        return self.by_day.drop_columns("day")

    @property
    def findings_json(self) -> list[dict[str, Any]]:
        return [
            {"kind": each.kind, "start": each.start, "end": each.end, "message": str(each)}
            for each in self.findings
        ]

    def verdict(self) -> str:
        """The raw against the corrected rate, in a sentence or two."""
        raw, corrected = self.figures["raw_cvr"], self.figures.get("corrected_cvr")
        if not corrected:
            return "No conversion was seen within the window."
        late = f"{self.figures['late_share']:.0%} of the conversions seen came after the window"
        short_window = any(finding.kind == "short_window" for finding in self.findings)
        if (short := 1 - raw / corrected) < 0.005:
            if short_window:
                return f"The conversion rate within the window is {_percent(raw)}, but {late}."
            return f"The conversion rate is {_percent(raw)}; the delay does not distort it."
        verdict = (
            f"The raw conversion rate is {_percent(raw)}, and {_percent(corrected)} once corrected "
            f"for the delay: ignoring the delay puts it {short:.0%} too low."
        )
        return f"{verdict} Besides, {late}." if short_window else verdict

    def sentences(self) -> list[str]:
        """The other figures, in words."""
        figures, dates = self.figures, self.by_day["date"]
        wait = " and the wait for reports" if "report_lag_days" in figures else ""
        lines = [
            f"{counted(round(figures['clicks']), 'click')} from {dates[0]} to {dates[-1]}, with "
            f"{counted(round(figures['conversions']), 'conversion')} so far. "
            f"{figures['immature_share']:.0%} of the clicks are younger than the window{wait}."
        ]
        if self.curve:
            half, most = (in_words(figures[f"delay/{q}_days"] * DAY) for q in ("median", "p90"))
            due = round(figures["conversions_to_come"])
            lines.append(
                f"Half of the conversions arrive within {half}, and 90% within {most}."
                + (f" About {due:,} are still to come." if due > 1 else "")
            )
        if "population_cvr" in figures:
            lines.append(
                f"Weighted by the propensities, the rate is {_percent(figures['population_cvr'])}; "
                f"the weights leave the worth of {figures['propensity/effective_share']:.0%} of "
                "the rows."
            )
        return lines

    def summary(self) -> str:
        found = f"{counted(len(self.findings), 'finding')}:" if self.findings else "No findings."
        lines = [self.verdict(), *self.sentences(), *self.notes, "", found]
        lines += [f"- {finding}" for finding in self.findings]
        return "\n".join(map(one_line, lines))

    def plot(self) -> "Figure":
        """The raw and the corrected rate by click date."""
        from defcvr.analyses.audit_plots import rate_plot

        if not self.curve:
            raise DefcvrError("No conversion was seen within the window, so there is no plot.")
        return rate_plot(self.by_day, self.axis, self.figures["corrected_cvr"])[0]

    def page(self) -> Page:
        from defcvr.analyses.audit_plots import arrivals_plot, rate_plot
        from defcvr.reports.plots import delay_plot

        report = Page("Audit of a click log", self.notes[0])
        report.callout(self.verdict())
        report.bullets(self.sentences())
        report.heading("Findings")
        for finding in self.findings:
            report.callout(str(finding), warning=True)
        if not self.findings:
            report.paragraph(
                "None: no impossible rows, stray times, gaps in tracking, surges, leaking "
                "features, short follow-up, short window or poor propensity overlap."
            )
        if self.curve and self.arrivals:
            report.heading("Conversion rate by click date")
            figure, width = rate_plot(self.by_day, self.axis, self.figures["corrected_cvr"])
            report.figure(
                figure,
                "Recent clicks have had little time to convert, so their raw rate falls. The "
                "corrected rate adds the conversions that are still to come; the band is its 90% "
                f"interval.{_pooled(width)}",
            )
            report.table(_recent_days(self.by_day))
            report.heading("Delay")
            report.figure(
                delay_plot(self.curve),
                "From click to conversion, within the window and corrected for censoring.",
            )
            report.heading("Conversions by the date they happened")
            figure, width = arrivals_plot(self.arrivals, self.axis)
            report.figure(
                figure,
                "Recorded conversions at any delay, and those that the clicks would bring within "
                f"the window at a steady rate. Gaps in tracking are shaded.{_pooled(width)}",
            )
        report.heading("What was read")
        report.bullets(self.notes)
        return report


def _pooled(width: int) -> str:
    return f" Each point covers {width} days." if width > 1 else ""


def _recent_days(by_day: pa.Table) -> ReportTable:
    columns = {
        "date": "Click date",
        "clicks": "Clicks",
        "conversions": "Conversions",
        "arrived": "Share arrived",
        "raw_cvr": "Raw rate",
        "corrected_cvr": "Corrected rate",
    }
    rows = by_day.select(list(columns))[-_RECENT_DAYS:].to_pylist()
    return ReportTable(
        list(columns.values()),
        [list(row.values()) for row in rows],
        caption="The latest click dates",
        formats={
            "Clicks": ",.0f",
            "Conversions": ",.0f",
            "Share arrived": ".0%",
            "Raw rate": ".2%",
            "Corrected rate": ".2%",
        },
    )


def _percent(rate: float) -> str:
    return f"{100 * rate:#.3g}".rstrip(".") + "%"


def audit(source: Source) -> Audit:
    """Measures and checks the clicks before the cut-off. Impossible rows are reported, not used."""
    snapshot = ClickSource.required(source, "An audit").open().unchecked_snapshot
    count, given = len(snapshot.train), snapshot.weight
    weight = np.ones(count, int) if given is None else given.astype(float)
    total, seen = weight.sum().item(), weight[snapshot.converted].sum().item()
    figures = {
        "clicks": total,
        "conversions": seen,
        "immature_share": float(weight @ (snapshot.elapsed < snapshot.clock.maturity) / total),
        "window_days": snapshot.window / DAY,
        "late_share": checks.late_share(snapshot),
        "raw_cvr": seen / total,
    } | {f"data/{name}": number for name, number in snapshot.counts.items()}
    if snapshot.report_lag:
        figures["report_lag_days"] = snapshot.report_lag / DAY
    clicks = curve = arrivals = None
    if cohorts := featureless_cohorts(snapshot):
        clicks = OpenClicks(snapshot, featureless_table(snapshot), cohorts)
        curve, arrivals = cohorts.clicks.curve, Arrivals.of(snapshot, cohorts)
        figures |= _corrected(clicks, weight)
    findings = checks.findings(snapshot, cohorts, arrivals)
    figures["findings"] = len(findings)
    by_day, notes = _by_day(snapshot, clicks, weight), describe(snapshot)
    return Audit(
        figures, curve, by_day, arrivals, findings, notes, snapshot.grid.axis, inputs_of(source)
    )


def _corrected(clicks: OpenClicks, weight: Floats) -> dict[str, float]:
    snapshot, curve, to_come = clicks.snapshot, clicks.cohorts.clicks.curve, clicks.to_come()
    final = weight * snapshot.converted + to_come
    figures = {
        "corrected_cvr": float(final.sum() / weight.sum()),
        "conversions_to_come": float(to_come.sum()),
        "delay/median_days": float(curve.quantile(0.5)),
        "delay/p90_days": float(curve.quantile(0.9)),
        "delay/follow_up_days": curve.follow_up,
    }
    propensity = snapshot.column(snapshot.events.roles.propensity, snapshot.train)
    if propensity is not None:
        figures |= {
            "population_cvr": float((final / propensity).sum() / (weight / propensity).sum()),
            "propensity/min": float(propensity.min()),
            "propensity/effective_share": effective_share(propensity),
        }
    return figures


def _by_day(snapshot: Snapshot, clicks: OpenClicks | None, weight: Floats) -> pa.Table:
    days, day = numbered(snapshot.click_times(snapshot.train) // DAY)
    total = sums(day, weight).astype(weight.dtype)
    seen = sums(day, weight * snapshot.converted).astype(weight.dtype)
    arrived, final = total, dict.fromkeys(("expected", "lower", "upper"), seen)
    if clicks:
        arrived = sums(day, weight * clicks.cohorts.clicks.curve.arrived(snapshot.elapsed))
        counts = clicks.counts(day, len(days))
        final = {name: each[:-1] for name, each in (counts | clicks.bounds(counts, day)).items()}
    shares = {
        "arrived": arrived,
        "raw_cvr": seen,
        "corrected_cvr": final["expected"],
        "corrected_lower": final["lower"],
        "corrected_upper": final["upper"],
    }
    dates = [snapshot.grid.axis.spell(number * DAY) for number in days.tolist()]
    return pa.table(
        {"date": dates, "day": days, "clicks": total, "conversions": seen}
        | {name: part / np.where(total > 0, total, np.nan) for name, part in shares.items()}
    )


def training_warnings(opened: Loader) -> tuple[str, ...]:
    """The findings that bear on a model of this data; none for ratings."""
    if not isinstance(opened, ClickLog):
        return ()
    found = checks.warnings(opened.snapshot, featureless_cohorts(opened.snapshot))
    opened.events.release()  # Training, which follows, needs none of the times that were read.
    return found
