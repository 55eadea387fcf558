"""How much the delay misleads in a click log, and what else is wrong with it."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from defcvr.analyses import audit_checks as checks
from defcvr.analyses.arrivals import Arrivals
from defcvr.analyses.audit_checks import Finding
from defcvr.analyses.open_clicks import OpenClicks
from defcvr.data.curve import DelayCurve
from defcvr.data.dataset import Source
from defcvr.data.logs import ClickSource
from defcvr.data.logs.cut import Cut, counted
from defcvr.data.logs.views import numbered
from defcvr.data.table import Flags, Floats, sums
from defcvr.data.times import DAY, Axis, in_words
from defcvr.experiments.inputs import inputs_of
from defcvr.reports.escape import one_line
from defcvr.system.files import write_json
from defcvr.system.folders import replacing


@dataclass(frozen=True, repr=False)
class Audit:
    """What `audit` found.

    Attributes:
        figures: Flat, as in `metrics.json`; docs/audit.md lists them.
        curve: None if there is no conversion, like `arrivals`.
        by_day: A row per click day: `date`, `day` (on `axis`), `clicks`, `conversions`, `arrived`
            (the share of conversions that should have been seen), `raw_cvr`, and `corrected_cvr`
            with its bounds `corrected_lower` and `corrected_upper`.
        notes: Sentences on what was read and what was set aside.
    """

    figures: dict[str, float]
    curve: DelayCurve | None
    by_day: pa.Table
    arrivals: Arrivals | None
    findings: tuple[Finding, ...]
    notes: tuple[str, ...]
    axis: Axis
    inputs: tuple[Path, ...] = ()

    def verdict(self) -> str:
        """The raw against the corrected rate, in a sentence or two."""
        raw, corrected = self.figures["raw_cvr"], self.figures.get("corrected_cvr")
        if not corrected:
            return "No conversion was seen within the window."
        late = f"{self.figures['late_share']:.0%} of the conversions seen came after the window"
        cut_off = any(finding.kind == "short_window" for finding in self.findings)
        if (short := 1 - raw / corrected) < 0.005:
            if cut_off:
                return f"The conversion rate within the window is {_percent(raw)}, but {late}."
            return f"The conversion rate is {_percent(raw)}; the delay does not distort it."
        return (
            f"The raw conversion rate is {_percent(raw)}, and {_percent(corrected)} once corrected "
            f"for the delay: ignoring the delay puts it {short:.0%} too low."
        ) + f" Besides, {late}." * cut_off

    def sentences(self) -> list[str]:
        """The other figures, in words."""
        figures, dates = self.figures, self.by_day["date"]
        lines = [
            f"{counted(round(figures['clicks']), 'click')} from {dates[0]} to {dates[-1]}, with "
            f"{counted(round(figures['conversions']), 'conversion')} so far. "
            f"{figures['immature_share']:.0%} of the clicks are younger than the window."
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
        """A short account for a terminal."""
        found = f"{counted(len(self.findings), 'finding')}:" if self.findings else "No findings."
        lines = [self.verdict(), *self.sentences(), *self.notes, "", found]
        lines += [f"- {finding}" for finding in self.findings]
        return "\n".join(map(one_line, lines))

    def __repr__(self) -> str:
        return self.summary()

    def write(self, folder: str | Path) -> Path:
        """Writes `report.html`, `metrics.json` and `by_day.csv`, and returns the report's path."""
        from defcvr.analyses.audit_report import page
        from defcvr.data.io.writing import writing

        with replacing(folder, "audit", self.inputs) as staged:
            page(self).write(staged / "report.html")
            write_json(staged / "metrics.json", self.figures)
            with writing(staged / "by_day.csv") as write:
                write(self.by_day.drop_columns("day").to_batches()[0])
        return Path(folder).expanduser() / "report.html"


def _percent(rate: float) -> str:
    return f"{100 * rate:#.3g}".rstrip(".") + "%"


def audit(source: Source) -> Audit:
    """Measures and checks the clicks before the cut-off. Impossible rows are reported, not used."""
    source = ClickSource.required(source, "An audit")
    cut = source.cut(strict=False)
    converted, clicks = ~np.isnan(cut.delay), OpenClicks.featureless(cut)
    weight = np.ones(len(converted), int) if cut.weight is None else cut.weight.astype(float)
    cohorts = clicks.cohorts if clicks else None
    curve = cohorts.clicks.curve if cohorts else None
    total, seen = weight.sum().item(), weight[converted].sum().item()
    figures = {
        "clicks": total,
        "conversions": seen,
        "immature_share": float(weight @ (cut.elapsed < cut.clock.maturity) / total),
        "window_days": cut.clock.window,
        "late_share": checks.late_share(cut),
        "raw_cvr": seen / total,
    } | {f"data/{name}": count for name, count in cut.counts.items()}
    if clicks:
        figures |= _corrected(clicks, weight, converted)
    findings = checks.findings(cut, cohorts)
    figures["findings"] = len(findings)
    return Audit(
        figures,
        curve,
        _by_day(cut, clicks, weight, converted),
        Arrivals.of(cut, cohorts) if cohorts else None,
        findings,
        tuple(source.notes(cut)),
        cut.log.axis,
        inputs_of(source),
    )


def _corrected(clicks: OpenClicks, weight: Floats, converted: Flags) -> dict[str, float]:
    cut, curve, to_come = clicks.cut, clicks.cohorts.clicks.curve, clicks.to_come()
    final = weight * converted + to_come
    figures = {
        "corrected_cvr": float(final.sum() / weight.sum()),
        "conversions_to_come": float(to_come.sum()),
        "delay/median_days": float(curve.quantile(0.5)),
        "delay/p90_days": float(curve.quantile(0.9)),
        "delay/follow_up_days": curve.follow_up,
    }
    if (propensity := cut.column(cut.log.layout.propensity, cut.train)) is not None:
        figures |= {
            "population_cvr": float((final / propensity).sum() / (weight / propensity).sum()),
            "propensity/min": float(propensity.min()),
            "propensity/effective_share": checks.effective_share(propensity),
        }
    return figures


def _by_day(cut: Cut, clicks: OpenClicks | None, weight: Floats, converted: Flags) -> pa.Table:
    days, day = numbered(cut.click_times(cut.train) // DAY)
    total, seen = (np.bincount(day, weight * x).astype(weight.dtype) for x in (1, converted))
    arrived, final = total, dict.fromkeys(("expected", "lower", "upper"), seen)
    if clicks:
        arrived = sums(day, weight * clicks.cohorts.clicks.curve.arrived(cut.elapsed))
        final = clicks.totals(day, len(days))[0]
    shares = {
        "arrived": arrived,
        "raw_cvr": seen,
        "corrected_cvr": final["expected"],
        "corrected_lower": final["lower"],
        "corrected_upper": final["upper"],
    }
    dates = [cut.log.axis.spell(number * DAY) for number in days.tolist()]
    return pa.table(
        {"date": dates, "day": days, "clicks": total, "conversions": seen}
        | {name: part / np.where(total > 0, total, np.nan) for name, part in shares.items()}
    )


def training_warnings(source: Source) -> tuple[str, ...]:
    """The findings that bear on a model of this source; none for ratings."""
    if not isinstance(source, ClickSource):
        return ()
    clicks = OpenClicks.featureless(cut := source.cut())
    return checks.warnings(cut, clicks.cohorts if clicks else None)
