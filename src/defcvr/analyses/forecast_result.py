"""A forecast's result: its tables, its verdict and its page."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pyarrow as pa

from defcvr.analyses.forecast_changes import Change
from defcvr.analyses.forecast_view import View
from defcvr.analyses.open_clicks import Columns
from defcvr.analyses.result import AnalysisResult
from defcvr.cohorts.pending import COVERAGE, TAILS
from defcvr.data.table import Floats
from defcvr.errors import DefcvrError, suggest
from defcvr.reports.page import Page
from defcvr.terminal import one_line

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_CHANGES = 6


@dataclass(frozen=True, repr=False)
class Forecast(AnalysisResult):
    """Totals within the window. A row of the log counts as `dataset.weight` clicks.

    Attributes:
        table: A row per segment and period; docs/forecast.md describes its columns.
        total: The same for all clicks, with `to_come`; and `actual` and `actual_value` if the log
            shows them.
        actual, actual_value: Per row, where the log runs on until they are final; else NaN.
        changes: What has changed, the most pressing first.
        warnings: Reasons to doubt the forecast.
    """

    command = "forecast"
    files: ClassVar = {
        "metrics.json": "total",
        "forecast.csv": "table",
        "changes.json": "changes_json",
    }

    table: pa.Table
    total: dict[str, float]
    actual: Floats
    actual_value: Floats
    changes: tuple[Change, ...]
    warnings: tuple[str, ...]
    notes: tuple[str, ...]
    _view: View
    _joint: Columns
    inputs: tuple[Path, ...] = ()

    @property
    def changes_json(self) -> list[dict[str, Any]]:
        return [change.to_json() for change in self.changes]

    def draws(self, n: int = 1000, of: str = "expected") -> Floats:
        """Joint draws `(n, rows)` of a column of `table`, for intervals of sums and ratios.

        Args:
            of: `expected` or `value`; by arrival also `future`, `future_value` or `total`.
        """
        if of not in self._joint:
            raise DefcvrError(f"This forecast has no draws of '{of}'. {suggest(of, self._joint)}")
        if not isinstance(n, int | np.integer) or n < 1:
            raise DefcvrError(f"n={n} is not valid: give a number of draws, 1 or more.")
        joint = self._joint[of]
        return joint[np.arange(n) % len(joint)].astype(np.float64)

    def verdict(self) -> str:
        return " ".join(filter(None, [self._conversions(), self._money(), self._future()]))

    def _interval(self, prefix: str, spec: str = ",.0f") -> str:
        lower, upper = (format(self.total[prefix + end], spec) for end in ("lower", "upper"))
        return f"{lower} to {upper}"

    def _conversions(self) -> str:
        seen, due, expected = (f"{self.total[n]:,.0f}" for n in ("observed", "to_come", "expected"))
        if not self.total["to_come"]:
            return f"No more conversions are due, so the {seen} conversions so far are final."
        return (
            f"{seen} conversions so far, and about {due} still to come: {expected} in all "
            f"({COVERAGE:.0%} interval {self._interval('')})."
        )

    def _money(self) -> str:
        total, sentence = self.total, ""
        if "value" in total:
            net = " net of refunds" * self._view.refunds
            sentence = f"They are worth {total['value']:,.0f}{net} ({self._interval('value_')})."
        if "cpa" in total:
            sentence += f" At a cost of {total['cost']:,.0f}, that is a CPA of {total['cpa']:,.2f}"
            if "roas" in total:
                sentence += f" and a ROAS of {total['roas']:.2f} ({self._interval('roas_', '.2f')})"
            sentence += "."
        return sentence.strip()

    def _current(self) -> list[str]:
        """On all segments together, in the period that the tables show."""
        view = self._view
        if not view.has_panels:
            return []
        rows = view.rows.period == view.current

        def amount(name: str, over: float = 1.0, spec: str = ",.0f") -> str:
            bounds = np.quantile(self._joint[name][:, rows].sum(1, dtype=float), TAILS) / over
            mean, lower, upper = (
                format(each, spec) for each in (view.columns[name][rows].sum() / over, *bounds)
            )
            return mean if lower == upper else f"{mean} ({lower} to {upper})"

        if view.by_arrival:
            return [
                f"Conversions expected for {view.current_name()}: {amount('total')}, of which "
                f"{amount('expected')} from the clicks already made."
            ]
        figures = [f"{amount('expected')} conversions"]
        if "value" in view.columns:
            figures.append(f"a {'net ' * view.refunds}value of {amount('value')}")
        if "roas" in view.columns and (cost := view.columns["cost"][rows].sum()):
            figures.append(f"a ROAS of {amount('value', cost, '.2f')}")
        return [f"Expected from the clicks of {view.current_name()}: {', '.join(figures)}."]

    def _future(self) -> str:
        if "future" not in self.total:
            return ""
        volume = self.total.get("volume")
        pace = "the present level" if volume is None else f"{volume:,.0f} clicks a day"
        return (
            f"At {pace}, the clicks not yet made add about "
            f"{self.total['future']:,.0f} conversions ({self._interval('future_')}) by "
            f"{self._view.last_day()}."
        )

    def hindsight(self) -> list[str]:
        """What then came, if the log shows it."""
        total = self.total
        if "actual" not in total or not total["to_come"]:
            return []

        def verdict(actual: str, prefix: str) -> str:
            inside = total[f"{prefix}lower"] <= total[actual] <= total[f"{prefix}upper"]
            return f"{total[actual]:,.0f} in all, {'inside' if inside else 'outside'} the interval."

        worth = (
            f" They were worth {verdict('actual_value', 'value_')}"
            if "actual_value" in total
            else ""
        )
        return [
            f"The log runs on past the cut-off, which the forecast does not use: "
            f"{total['actual'] - total['observed']:,.0f} more came, {verdict('actual', '')}{worth}"
        ]

    def _news(self) -> list[str]:
        shown = [str(change) for change in self.changes[:_MOST_CHANGES]]
        more = len(self.changes) - len(shown)
        return shown + [f"changes.json has {more:,} more."] * (more > 0)

    def summary(self) -> str:
        lines = [*self._news(), *self._view.too_young(), *self._current(), self.verdict()]
        lines = [*map(one_line, [*lines, *self.hindsight(), *self.warnings, *self.notes])]
        return "\n".join([*lines, "", self._view.headline(10).text()])

    def plot(self) -> "Figure":
        """A small plot for each of the largest segments over time, or else a bar for each row."""
        from defcvr.analyses.forecast_plots import main_plot

        return main_plot(self._view, self.changes)

    def page(self) -> Page:
        from defcvr.analyses.forecast_plots import add_plots

        view = self._view
        report = Page(view.title(), self.notes[0])
        report.heading("What changed")
        for change in self.changes[:_MOST_CHANGES]:
            report.callout(str(change), warning=change.is_bad)
        for sentence in self._news()[_MOST_CHANGES:] + view.too_young():
            report.paragraph(sentence)
        if not self.changes:
            report.paragraph("No clear change was found.")
        for warning in self.warnings:
            report.callout(warning, warning=True)
        for sentence in self._current() or [self.verdict()]:
            report.callout(sentence)
        add_plots(report, view, self.changes)
        report.heading("The figures")
        report.table(view.headline())
        if view.has_panels:
            report.paragraph(f"Over the whole log: {self.verdict()}")
        for sentence in self.hindsight():
            report.paragraph(sentence)
        if view.has_panels and view.settings.by:
            report.table(view.details())
        report.heading("What was read")
        report.bullets(self.notes)
        return report
