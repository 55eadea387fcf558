"""How much the delay misleads in a click log, and what else is wrong with it."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from defcvr.analyses import audit_checks as checks
from defcvr.analyses.audit_checks import Arrivals, Finding
from defcvr.data.curve import DelayCurve, estimate_curve
from defcvr.data.dataset import Source
from defcvr.data.logs import ClickSource
from defcvr.data.logs.axis import DAY, Axis, in_words
from defcvr.data.logs.cut import counted
from defcvr.data.logs.views import numbered
from defcvr.experiments.inputs import inputs_of
from defcvr.files import write_json
from defcvr.folders import replacing
from defcvr.reports.escape import one_line


@dataclass(frozen=True, repr=False)
class Audit:
    """What `audit` found.

    Attributes:
        figures: Flat, as in `metrics.json`; docs/audit.md lists them.
        curve: None if there is no conversion, like `arrivals`.
        by_day: A row per click day: `date`, `day` (on `axis`), `clicks`, `conversions`, `arrived`
            (the share of conversions that should have been seen), `raw_cvr` and `corrected_cvr`.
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
        """The raw against the corrected rate, in one sentence."""
        raw, corrected = self.figures["raw_cvr"], self.figures.get("corrected_cvr")
        if not corrected:
            return "No conversion was seen within the window."
        if (short := 1 - raw / corrected) < 0.005:
            return f"The conversion rate is {_percent(raw)}; the delay does not distort it."
        return (
            f"The raw conversion rate is {_percent(raw)}, and {_percent(corrected)} once corrected "
            f"for the delay: ignoring the delay puts it {short:.0%} too low."
        )

    def sentences(self) -> list[str]:
        """The other figures, in words."""
        figures, dates = self.figures, self.by_day["date"]
        lines = [
            f"{counted(int(figures['clicks']), 'click')} from {dates[0]} to {dates[-1]}, with "
            f"{counted(int(figures['conversions']), 'conversion')} so far. "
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
        from defcvr.data.logs.streams import writing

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
    layout, converted = cut.log.layout, ~np.isnan(cut.delay)
    given = cut.column(layout.weight, cut.train)
    weight = np.ones(len(converted)) if given is None else given.astype(np.float64)
    curve = arrivals = None
    arrived: np.ndarray = np.ones(len(converted))
    if (seen := float(weight[converted].sum())) > 0:
        curve = estimate_curve(cut.delay, cut.elapsed, cut.clock, given)
        arrivals, arrived = Arrivals.of(cut, curve), curve.arrived(cut.elapsed)

    figures = {
        "clicks": len(converted),
        "conversions": int(converted.sum()),
        "immature_share": float((cut.elapsed < cut.clock.maturity).mean()),
        "window_days": cut.clock.window,
        "raw_cvr": seen and seen / float(weight.sum()),
    } | {f"data/{name}": count for name, count in cut.counts.items()}
    if curve:
        figures |= {
            "corrected_cvr": min(seen / float((weight * arrived).sum()), 1.0),
            "conversions_to_come": float(converted.sum() * (1 / arrived.mean() - 1)),
            "delay/median_days": float(curve.quantile(0.5)),
            "delay/p90_days": float(curve.quantile(0.9)),
            "delay/follow_up_days": curve.follow_up,
        }
        if (propensity := cut.column(layout.propensity, cut.train)) is not None:
            inverse = weight / propensity
            figures |= {
                "population_cvr": float(inverse[converted].sum() / (inverse * arrived).sum()),
                "propensity/min": float(propensity.min()),
                "propensity/effective_share": checks.effective_share(propensity),
            }

    days, day = numbered(cut.click_times(cut.train) // DAY)
    total, hits, exposure = (np.bincount(day, weight * part) for part in (1, converted, arrived))
    with np.errstate(divide="ignore", invalid="ignore"):
        by_day = pa.table(
            {
                "date": [cut.log.axis.spell(number * DAY) for number in days.tolist()],
                "day": days,
                "clicks": np.bincount(day),
                "conversions": np.bincount(day[converted], minlength=len(days)),
                "arrived": exposure / total,
                "raw_cvr": hits / total,
                "corrected_cvr": np.minimum(hits / exposure, 1),
            }
        )
    findings = (
        *checks.impossible_rows(cut),
        *checks.leaks(cut),
        *checks.stray_times(cut),
        *(checks.tracking_gaps(cut, arrivals) if arrivals else ()),
        *checks.follow_up(cut, curve),
        *checks.overlap(cut),
    )
    figures["findings"] = len(findings)
    notes = tuple(source.notes(cut))
    return Audit(figures, curve, by_day, arrivals, findings, notes, cut.log.axis, inputs_of(source))
