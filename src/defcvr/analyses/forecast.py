"""What the clicks already made will bring in the end: conversions, value, CPA and ROAS."""

import math
from collections.abc import Collection
from dataclasses import replace

import numpy as np
import pyarrow as pa

from defcvr.analyses.audit_checks import warnings
from defcvr.analyses.forecast_arrivals import ByArrival, Layout
from defcvr.analyses.forecast_axes import ByClick, Totals
from defcvr.analyses.forecast_changes import Change, Names, changes, most_pressing_first
from defcvr.analyses.forecast_money import Money
from defcvr.analyses.forecast_prices import price_changes
from defcvr.analyses.forecast_result import Forecast
from defcvr.analyses.forecast_rows import ForecastSettings, Rows, Segments
from defcvr.analyses.forecast_view import YOUNG, View
from defcvr.analyses.open_clicks import Columns, OpenClicks, featureless_table, logged_clicks
from defcvr.analyses.stored import cutoff_of, open_as_trained
from defcvr.cohorts.clicks import log_odds
from defcvr.cohorts.model import CohortModel
from defcvr.config.recipe import Config
from defcvr.data.dataset import Source
from defcvr.data.encoder import FIRST, Categorical
from defcvr.data.io.writing import without_clashes
from defcvr.data.logs import ClickLog, ClickSource
from defcvr.data.logs.remembered import with_amounts
from defcvr.data.pipeline.notes import describe
from defcvr.data.table import Floats, Index, sums
from defcvr.data.times import DAY
from defcvr.errors import DefcvrError
from defcvr.estimators.additive.clumps import Cells
from defcvr.estimators.value import ValueModel
from defcvr.experiments.evaluation import fit_one
from defcvr.experiments.inputs import inputs_of
from defcvr.serving.members import Additive
from defcvr.serving.predictor import Predictor


def forecast(source: Source, config: Config, settings: ForecastSettings) -> Forecast:
    """Trains at the cut-off, and adds up each open click's chance of converting still."""
    log = ClickSource.required(source, "A forecast", settings.by, rates=False).open()
    question = _Question(log, settings)
    if not log.has_clicks:
        return question.answer(_one_rate(log), own=True)
    return question.answer(fit_one(source, config, question.log).fit.model, own=True)


def _one_rate(log: ClickLog) -> Predictor:
    """Nominal clicks do not differ, which leaves everything to the cohort model."""
    clicks = logged_clicks(featureless_table(log.snapshot), log.snapshot.clock, None)
    rate, about = Additive(float(log_odds(clicks.rate[0])), {}), {"method": "the cohort model"}
    return Predictor(log.encoding.encoder, clicks.curve, (rate,), about=about)


def forecast_stored(
    model: Predictor, source: Source, settings: ForecastSettings, given: Collection[str]
) -> Forecast:
    """With a stored model, which says how to read the log unless a setting is `given`."""
    source = ClickSource.required(source, "A forecast", settings.by, rates=False)
    source = with_amounts(source, model.about.get("log", {}), given)
    return forecast_with(model, open_as_trained(model, source, given), settings)


def forecast_with(model: Predictor, log: ClickLog, settings: ForecastSettings) -> Forecast:
    """With a model that was trained on this log, or on an earlier export of it."""
    snapshot, grid, trained = log.snapshot, log.snapshot.grid, cutoff_of(model)
    cutoff = grid.floor(grid.axis.parse("The model's cut-off", trained)) if trained else None
    # A part of the same export, such as one campaign's rows, ends a little sooner.
    if cutoff is not None and cutoff > snapshot.cutoff + DAY * (log.source.as_of is None):
        raise DefcvrError(
            f"The model has seen the log up to {grid.spell(cutoff)}, which is after the cut-off "
            f"({grid.spell(snapshot.cutoff)}). Give a newer log or a later dataset.as_of, or "
            "leave the model out."
        )
    question = _Question(log.encoded_by(model.encoder), settings)
    return question.answer(model, own=cutoff == snapshot.cutoff)


class _Question:
    """All that needs no model, so that bad settings and costs are refused before training."""

    def __init__(self, log: ClickLog, settings: ForecastSettings) -> None:
        self.log, self.settings, self.snapshot = log, settings, log.snapshot
        self.segments, self.costs, self.layout = Segments.of(log, settings), None, None
        if settings.volume is not None and not log.has_clicks:
            raise DefcvrError("volume is in clicks, and these counts have none. Leave it out.")
        if settings.axis == "arrival":
            self.layout = Layout(log.snapshot, self.segments, settings)
        else:
            self.rows, self.row = Rows.of_clicks(log, self.segments, settings)
            self.costs = log.costs()

    def answer(self, model: Predictor, own: bool) -> Forecast:
        """`own` says whether the model was trained at this cut-off."""
        log, snapshot, settings = self.log, self.snapshot, self.settings
        clicks, money = self._open_clicks(model, own), self._money(model)
        totals: Totals
        if self.layout:
            totals = ByArrival(clicks, self.layout, money, settings.volume)
        else:
            totals = ByClick(
                clicks, self.rows, self.row, money, self.costs.per_click if self.costs else None
            )
        columns = totals.columns()
        if not log.has_clicks:
            columns = {
                n: each for n, each in columns.items() if not n.startswith(("clicks", "cvr"))
            }
        total = {name: each[-1].item() for name, each in columns.items() if math.isfinite(each[-1])}
        total["to_come"] = total["expected"] - total["observed"]
        if isinstance(totals, ByArrival) and log.has_clicks:
            total["volume"] = totals.volume
        columns = {name: each[:-1] for name, each in columns.items()}
        if "maturity" in columns:
            columns["too_young"] = columns["maturity"] < YOUNG
        actual = self._actual(len(totals.rows))
        total |= {n: float(each.sum()) for n, each in actual.items() if not np.isnan(each).any()}

        labels = totals.rows.labels("period" if settings.every else "date")
        table = pa.table(
            dict(zip(without_clashes(list(labels), columns), labels.values(), strict=True))
            | {name: pa.array(each, from_pandas=True) for name, each in columns.items()}
        )
        cutoff, refunds = snapshot.grid.wall(snapshot.cutoff) / DAY, log.events.roles.refund_time
        since = "" if own else f", trained up to {cutoff_of(model) or 'an unknown date'}"
        notes = (
            *describe(snapshot),
            *(log.ledger.notes() if log.ledger else ()),
            *(self.costs.notes if self.costs else ()),
            f"Method: {model.about['method']}{since}.",
        )
        return Forecast(
            table,
            total,
            actual["actual"],
            actual["actual_value"],
            self._changes(model, clicks),
            warnings(snapshot, clicks.cohorts),
            notes,
            View(totals.rows, columns | actual, settings, cutoff, bool(refunds)),
            totals.joint,
            inputs_of(log.source),
        )

    def _open_clicks(self, model: Predictor, own: bool) -> OpenClicks:
        """Fits the cohort model, in which the `by` columns' segments are always fitted."""
        log, by, segment = self.log, self.settings.by, self.segments.of_click
        if not self.snapshot.converted.any():
            raise DefcvrError(
                "No conversion was seen before the cut-off, so there is nothing to go by. Check "
                "the conversion column, or give a longer log."
            )
        value = model.conversion_value if model.value else None
        table, earlier = log.clicks_under(model.row_model().cvr, value), log.earlier()
        fields, field = [*range(table.store.shape[1])], None
        if len(by) == 1 and by[0] in log.events.roles.categorical:
            field = [each.name for each in model.encoder.inputs].index(by[0])
        if field is not None and not own:  # Its rates may be stale, and its values new.
            fields.remove(field)
            field = None
        if by and field is None:  # The model does not know them, so they follow its fields.
            field, table = table.store.shape[1], table.with_columns(segment=segment.astype(float))
            if earlier is not None:  # Their values are not known, and count as one more.
                earlier = earlier.with_columns(segment=np.full(len(earlier), self.segments.count))
        clicks = logged_clicks(table, self.snapshot.clock, earlier, model.row_model())
        cohorts = CohortModel(clicks, fields, field, nominal=not log.has_clicks)
        return OpenClicks(self.snapshot, table, cohorts, field)

    def _money(self, model: Predictor) -> Money | None:
        """Values are fitted to this log, whatever the model has stored."""
        if (orders := self.log.orders()) is None:
            return None
        snapshot, window = self.snapshot, self.snapshot.clock.window
        weight = np.ones(len(snapshot.train)) if snapshot.weight is None else snapshot.weight
        segment, weight = self.segments.of_click[snapshot.converted], weight[snapshot.converted]
        known = set(self.settings.by) <= {each.name for each in model.encoder.inputs}
        segments = None if known else Cells(segment, self.segments.count)
        fitted = ValueModel.fit(orders, model.encoder, window, segments)
        return Money(fitted, segment, self.segments.count, weight, window)

    def _changes(self, model: Predictor, clicks: OpenClicks) -> tuple[Change, ...]:
        snapshot, segment, axis = self.snapshot, self.segments.of_click, self.log.events.axis
        found = changes(clicks.cohorts, snapshot, self._names(model), clicks.unit)
        weight = np.ones(len(segment)) if snapshot.weight is None else snapshot.weight
        if not self.log.has_clicks:
            found = [self._in_volume(change, weight) for change in found]
        elif self.costs:
            day: Index = snapshot.click_times(snapshot.train) // DAY
            found += price_changes(
                "cost", self.costs.per_click, weight, day, segment, self.segments, axis
            )
        if ledger := self.log.ledger:
            rows, (value, day) = ledger.rows, ledger.values_and_days()
            found += price_changes(
                "value", value, weight[rows], day, segment[rows], self.segments, axis
            )
        return most_pressing_first(found)

    def _in_volume(self, change: Change, weight: Floats) -> Change:
        """A change in the rate of nominal clicks, as one in the conversions a day."""
        if change.is_on_calendar:
            return change
        own = np.ones(len(weight), bool)
        for name, value in change.segment.items():
            groups = self.log.groups(name)
            own &= groups.store == groups.labels.index(value)
        daily = weight[own].sum() / len(np.unique(self.snapshot.elapsed[own]))
        kind = change.kind.replace("rate", "volume")
        return replace(change, kind=kind, before=change.before * daily, after=change.after * daily)

    def _names(self, model: Predictor) -> dict[int, Names]:
        """A column's rare, missing and unseen values are no segment, nor is a number's bin."""
        names: dict[int, Names] = {
            at: {code: {field.name: value} for code, value in enumerate(field.values, FIRST)}.get
            for at, field in enumerate(model.encoder.inputs)
            if isinstance(field, Categorical)
        }
        segments = self.segments
        names[len(model.encoder.inputs)] = lambda at: (
            segments.values(at) if at < segments.count else None
        )
        return names

    def _actual(self, size: int) -> Columns:
        """What each row came to, where the log shows it."""
        snapshot = self.snapshot
        actual = {"actual": np.full(size, np.nan), "actual_value": np.full(size, np.nan)}
        if snapshot.end <= snapshot.cutoff:
            return actual
        label, settled = snapshot.labels(snapshot.train), snapshot.settled(snapshot.train)
        rows: Index = np.arange(len(label))
        if self.layout and not settled.all():
            return actual
        rows = np.flatnonzero(label) if self.layout else rows
        row = self.layout.row_of_conversion(rows) if self.layout else self.row
        for name, final in zip(actual, self.log.finals(), strict=False):
            weighted = final if snapshot.weight is None else final * snapshot.weight
            actual[name] = sums(row, weighted[rows], size)
        return actual
