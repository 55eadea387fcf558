"""The Python API. It leaves no file, log or cache behind, and docs/python.md describes it.

`clicks` and `conversions` are pandas, Polars, Arrow or Spark tables, or paths. `settings` are those
of the command line: the `dataset.` ones by their bare names, and `backbone.dim` as `backbone__dim`.
`config_dir` is a folder of your own presets and classes.
"""

from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, Unpack

import numpy as np
import pyarrow as pa

from defcvr.analyses import audit as auditing
from defcvr.config import presets
from defcvr.data.dataset import Source
from defcvr.data.distributed.spark import is_spark
from defcvr.data.logs import ClickSource, CountsSource, LogSource, SyntheticLogSource
from defcvr.data.logs.settings import as_setting
from defcvr.data.ratings import RatingTables
from defcvr.data.table import Floats
from defcvr.errors import DefcvrError, suggest
from defcvr.keywords import Keywords, LogKeywords, with_keywords
from defcvr.serving import pickles, storage
from defcvr.serving.one_row import RowScorer
from defcvr.serving.predict import PredictSettings, score
from defcvr.serving.predictor import Predictor
from defcvr.system.isolation import logging_and_warnings_restored
from defcvr.system.threads import meanwhile
from defcvr.terminal import one_line

if TYPE_CHECKING:  # Each is imported by the call that needs it.
    from defcvr.analyses.abtest import ABTest
    from defcvr.analyses.backtest import Backtest
    from defcvr.analyses.explain import Explanation
    from defcvr.analyses.forecast_result import Forecast
    from defcvr.analyses.monitor import Monitor

_METHOD_KEYS = (*presets.METHOD_KEYS, "config_dir")
_DATASETS: dict[str, Any] = {"log": LogSource, "counts": CountsSource, "ratings": RatingTables}

pickles.register()


def _source(data: Any, conversions: Any, settings: Mapping[str, Any], test: Any = None) -> Source:
    """The data, with those of `settings` that are not the method's."""
    settings = dict(settings)
    if data is None and (data := settings.pop("clicks", None)) is None:
        raise DefcvrError("Give the log first: a table, or the path of its files.")
    if (dataset := settings.pop("dataset", "log")) not in _DATASETS:
        raise DefcvrError(f"dataset={dataset} is not valid here. {suggest(dataset, _DATASETS)}")
    if not isinstance(data, Source):
        kind = _DATASETS[dataset]
        return kind.of_data(data, conversions, test, _own_settings(kind, settings))
    if test is not None:
        raise DefcvrError('test= takes the random ratings of dataset="ratings", beside a table.')
    if conversions is not None:
        settings["conversions"] = conversions
    return data.replace(**_own_settings(type(data), settings))


def _own_settings(kind: type[Source], settings: Mapping[str, Any]) -> dict[str, Any]:
    """Those that are not the method's. The source must know each."""
    names = {field.name for field in fields(kind)} - {"name", "path"}
    own = {name: value for name, value in settings.items() if not _is_of_method(name, value, kind)}
    if unknown := [name for name in own if name not in names]:
        hint = suggest(unknown[0], [*names, *_METHOD_KEYS])
        if kind is LogSource and hasattr(CountsSource(), unknown[0]):
            hint = 'For a table of totals, add dataset="counts".'
        elif kind is LogSource and hasattr(RatingTables(), unknown[0]):
            hint = 'For ratings, add dataset="ratings".'
        raise DefcvrError(f"There is no setting '{unknown[0]}'. {hint}")
    return own


def _is_of_method(name: str, value: Any, kind: type[Source]) -> bool:
    """Simulated sources have a `delay` or a `selection` too, but theirs is never text."""
    is_of_source = name in {field.name for field in fields(kind)} and not isinstance(value, str)
    return name.partition("__")[0] in _METHOD_KEYS and not is_of_source


def _config(method: str, source: Source, settings: Mapping[str, Any]) -> dict[str, Any]:
    """The method's config, with those of `settings` that are its own."""
    overrides = {
        name.replace("__", "."): _plain(value)
        for name, value in settings.items()
        if _is_of_method(name, value, type(source))
    }
    folder = overrides.pop("config_dir", None)
    folders = [presets.importable(folder)] if folder else []
    return presets.compose(method, overrides, folders, source)


def _plain(value: Any) -> Any:
    """A setting in a form that JSON and OmegaConf can hold."""
    value = as_setting(value)
    if isinstance(value, Mapping):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, np.generic):
        return value.item()
    is_list = hasattr(value, "__iter__") and not isinstance(value, str)
    return [_plain(each) for each in value] if is_list else value


class CVRModel:
    """Predicts the chance that a click converts within the window, in scikit-learn's manner.

    Attributes:
        model_: What `fit` learned.
        notes_: Sentences on what was read, set aside and decided.
        metrics_: What `defcvr train` writes to `metrics.json`; empty after `load`.
    """

    model_: Predictor
    notes_: list[str]
    metrics_: dict[str, float]
    _scorer: RowScorer | None = None

    @with_keywords
    def __init__(self, method: str = "auto", **settings: Unpack[Keywords]) -> None:
        self.method = method
        self.settings: dict[str, Any] = dict(settings)

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        return {"method": self.method, **self.settings}

    def set_params(self, **params: Any) -> Self:
        self.method = params.pop("method", self.method)
        self.settings = self.settings | params
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_scorer"}

    def __repr__(self) -> str:
        return f"CVRModel({', '.join(f'{k}={v!r}' for k, v in self.get_params().items())})"

    def __sklearn_tags__(self) -> Any:
        from sklearn.utils import Tags, TargetTags

        return Tags(estimator_type=None, target_tags=TargetTags(required=False))

    @logging_and_warnings_restored()
    def fit(
        self, clicks: Any, y: None = None, *, conversions: Any = None, test: Any = None
    ) -> Self:
        """The labels come from the conversion times, so there is no `y`.

        Args:
            test: With `dataset="ratings"`, the random ratings: a table or a path.
        """
        if y is not None:
            raise DefcvrError(
                "fit takes no labels: they come from the column that conversion_time names. "
                "Pass a table of conversions as conversions=..."
            )
        source = _source(clicks, conversions, self.settings, test)
        config = _config(self.method, source, self.settings)
        from defcvr.experiments.evaluation import fit_one

        opened = source.open()
        warnings = meanwhile(auditing.training_warnings, opened)
        result = fit_one(source, config, opened)
        notes = [*result.fit.model.about["notes"], *warnings()]
        # A stored model must not say where code is imported from: whoever loads it does.
        settings = {name: value for name, value in self.settings.items() if name != "config_dir"}
        settings.pop("costs", None)  # It may be a table, and no model depends on it.
        about = result.fit.model.about | {"settings": _plain(settings), "notes": notes}
        self.model_, self.notes_ = replace(result.fit.model, about=about), [*map(one_line, notes)]
        self.metrics_ = result.record.metrics
        return self

    def _fitted(self) -> Predictor:
        if not hasattr(self, "model_"):
            raise DefcvrError("This model has not been trained. Call fit first.")
        return self.model_

    def _score(self, answer: str, rows: Any, **question: Any) -> Any:
        from defcvr.serving.on_spark import with_scores

        if is_spark(rows):
            return with_scores(self._fitted(), rows, PredictSettings(**question))
        return score(self._fitted(), rows, PredictSettings(**question))[answer]

    def predict(self, rows: Any, horizon: Any = None, *, click_time: str | None = None) -> Floats:
        """Each row's chance of converting within the window, or within `horizon` such as `7d`.

        A Spark DataFrame comes back as one, with the columns that `defcvr predict` adds.

        Args:
            click_time: The column of click times, for a model that reads the hour or the weekday.
                By default it is the one that `fit` used, if the rows have it.
        """
        click_time = click_time if self._fitted().reads_click_time else None
        answer = "cvr" if horizon is None else "cvr_horizon"
        return self._score(answer, rows, horizon=horizon, click_time=click_time)

    def predict_one(
        self, row: Mapping[str, Any], horizon: Any = None, *, click_time: str | None = None
    ) -> float:
        """`predict` for one row, given as a dict, in microseconds. Threads may share the model."""
        if horizon is None:
            return self._row_scorer().cvr(row, click_time)
        return self.score_one(row, horizon, click_time=click_time)["cvr_horizon"]

    def score_one(
        self,
        row: Mapping[str, Any],
        horizon: Any = None,
        *,
        elapsed: str | None = None,
        click_time: str | None = None,
        as_of: Any = None,
    ) -> dict[str, float]:
        """The columns that `defcvr predict` adds, for one row.

        They are `cvr`, `expected_value` if the model has values, `cvr_horizon` with a `horizon`,
        and `cvr_pending` with `elapsed` or `as_of`, which are as in `predict_pending`.
        """
        if as_of is not None and elapsed is None:
            click_time = click_time or self._click_time()
        return self._row_scorer().answers(row, horizon, elapsed, click_time, as_of)

    def _row_scorer(self) -> RowScorer:
        model, scorer = self._fitted(), self._scorer
        if scorer is None or scorer.model is not model:
            scorer = self._scorer = RowScorer(model)
        return scorer

    def _click_time(self) -> str:
        trained = self._fitted().encoder.time_column  # A model of format 1 does not know it.
        return trained or self.settings.get("click_time", LogSource.click_time)

    def predict_value(self, rows: Any, *, click_time: str | None = None) -> Floats:
        """Each row's `expected_value`: `predict` times its conversion's value, net of refunds."""
        if not self._fitted().value:
            raise DefcvrError("This model has no values. Train it with value= set to their column.")
        click_time = click_time if self._fitted().reads_click_time else None
        return self._score("expected_value", rows, click_time=click_time)

    def predict_proba(self, rows: Any) -> Floats:
        """Two columns: the chance of not converting, and `predict`."""
        if is_spark(rows):
            raise DefcvrError("For a Spark DataFrame, call predict: it adds the column cvr.")
        cvr = self.predict(rows)
        return np.column_stack([1 - cvr, cvr])

    def predict_pending(
        self,
        rows: Any,
        *,
        elapsed: str | None = None,
        click_time: str | None = None,
        as_of: Any = None,
    ) -> Floats:
        """Each row's chance of converting still, given that it has not so far.

        Args:
            elapsed: The column of days since the click.
            click_time: Or the column of click times; by default the one that `fit` used.
            as_of: The moment up to which the time since `click_time` is counted.
        """
        if elapsed is None and click_time is None:
            click_time = self._click_time()
        if elapsed is None and as_of is None:
            raise DefcvrError(
                f"Set as_of to the moment up to which time since '{click_time}' is counted."
            )
        return self._score("cvr_pending", rows, elapsed=elapsed, click_time=click_time, as_of=as_of)

    @with_keywords
    def forecast(
        self,
        data: Any = None,
        conversions: Any = None,
        *,
        by: str | Sequence[str] | None = None,
        every: str | None = None,
        axis: str = "click",
        volume: float | None = None,
        **settings: Unpack[LogKeywords],
    ) -> "Forecast":
        """`defcvr.forecast` without training, on the same log or on a newer export.

        Args:
            settings: Of the log. By default it is read as in training, and up to its end.
        """
        from defcvr.analyses.forecast import forecast_stored
        from defcvr.analyses.forecast_rows import ForecastSettings

        question = ForecastSettings.of({"by": by, "every": every, "axis": axis, "volume": volume})
        source = self._newer(data, conversions, settings)
        return forecast_stored(self._fitted(), source, question, settings)

    @with_keywords
    def monitor(
        self,
        data: Any = None,
        conversions: Any = None,
        *,
        by: str | Sequence[str] | None = None,
        since: Any = None,
        **settings: Unpack[LogKeywords],
    ) -> "Monitor":
        """Whether the clicks since the cut-off, or `since`, convert as this model says they should.

        Args:
            by: The columns whose segments are tested too.
            settings: Of the log. By default it is read as in training, and up to its end.
        """
        from defcvr.analyses.monitor import monitor

        return monitor(
            self._fitted(), self._newer(data, conversions, settings), by, since, settings
        )

    def _newer(self, data: Any, conversions: Any, settings: Mapping[str, Any]) -> Source:
        """Of the kind that the model was trained on, unless `dataset` says otherwise."""
        dataset = "counts" if "counts" in self._fitted().about.get("log", {}) else "log"
        return _source(data, conversions, {"dataset": dataset, **settings})

    def explain(self) -> "Explanation":
        """Each feature's importance and effects, and what each attribution window would capture."""
        from defcvr.analyses.explain import explain

        return explain(self._fitted())

    def save(self, folder: str | Path) -> None:
        """Writes the folder that `load` and `defcvr predict` read."""
        storage.save(self._fitted(), folder)

    @classmethod
    def load(cls, folder: str | Path, config_dir: str | Path | None = None) -> Self:
        """From `save`, or from the `model/` folder of a run."""
        own = {"config_dir": presets.importable(config_dir)} if config_dir else {}
        model = storage.load(folder)
        loaded = cls(model.about.get("method", "auto"), **model.about.get("settings", {}) | own)
        loaded.model_, loaded.metrics_ = model, {}
        loaded.notes_ = [*map(one_line, model.about.get("notes", []))]
        return loaded

    def to_onnx(
        self,
        path: str | Path,
        horizon: Any = None,
        *,
        elapsed: str | None = None,
        click_time: str | None = None,
    ) -> None:
        """A graph that gives `cvr` and, if the model has values, `expected_value`.

        Args:
            horizon: Adds the output `cvr_horizon`.
            elapsed: Names an input of days since the click, and adds the output `cvr_pending`.
            click_time: Names an input of click times, for the effects of the hour and the weekday.
        """
        from defcvr.serving.onnx_export import write_onnx

        write_onnx(self._fitted(), Path(path).expanduser(), horizon, elapsed, click_time)


load = CVRModel.load


@with_keywords
def audit(
    data: Any = None, conversions: Any = None, **settings: Unpack[LogKeywords]
) -> auditing.Audit:
    """How much the delay misleads in a log, and what else is wrong with it. It trains nothing."""
    return auditing.audit(_source(data, conversions, settings))


@logging_and_warnings_restored()
@with_keywords
def backtest(
    data: Any = None,
    conversions: Any = None,
    *,
    method: str = "auto",
    methods: Sequence[str] | None = None,
    cutoffs: int | Sequence[Any] = 4,
    by: str | None = None,
    **settings: Unpack[Keywords],
) -> "Backtest":
    """Replays a log, to see whether correcting the delay would have paid."""
    source = _source(data, conversions, settings)
    names = [methods] if isinstance(methods, str) else methods or [method]
    configs = [_config(name, source, settings) for name in names]
    from defcvr.analyses.backtest import backtest

    return backtest(source, configs, cutoffs, by)


@logging_and_warnings_restored()
@with_keywords
def forecast(
    data: Any = None,
    conversions: Any = None,
    *,
    method: str = "auto",
    by: str | Sequence[str] | None = None,
    every: str | None = None,
    axis: str = "click",
    volume: float | None = None,
    **settings: Unpack[Keywords],
) -> "Forecast":
    """What the clicks already made will bring: conversions and, if the log has them, money.

    Args:
        by: The columns whose values make segments.
        every: `day`, `week` or `month`. Without it, a row is a segment, or else a click day.
        axis: Whether a conversion belongs to the period of its `click`, or of its `arrival`.
        volume: By arrival, the clicks a day from now on; by default those of the latest week.
    """
    source = _source(data, conversions, settings)
    config = _config(method, source, settings)
    from defcvr.analyses.forecast import forecast
    from defcvr.analyses.forecast_rows import ForecastSettings

    question = ForecastSettings.of({"by": by, "every": every, "axis": axis, "volume": volume})
    return forecast(source, config, question)


@with_keywords
def abtest(
    data: Any = None,
    conversions: Any = None,
    *,
    arm: str,
    control: Any,
    unit: str | None = None,
    **settings: Unpack[LogKeywords],
) -> "ABTest":
    """Each arm's lift in the final rate, apart from its change in speed. It trains nothing.

    Args:
        arm: The column that names each click's arm. Rows where it is empty are history.
        control: The arm that the others are compared with.
        unit: The column of what was assigned to an arm, such as the user, if it has several rows.
    """
    from defcvr.analyses.abtest import abtest

    return abtest(_source(data, conversions, settings), arm, control, unit)


@logging_and_warnings_restored()
@with_keywords
def row_weights(
    data: Any = None,
    conversions: Any = None,
    *,
    method: str = "logreg_fsiw",
    **settings: Unpack[Keywords],
) -> pa.Table:
    """The label and the weight of each click before the cut-off; `row` counts from 1."""
    source = ClickSource.required(_source(data, conversions, settings), "Weighting")
    config, log = _config(method, source, settings), source.open()
    from defcvr.analyses.row_weights import row_weights

    return pa.Table.from_batches(log.rows_with(row_weights(log, config)))


def simulate(follow_up: float = 0.0, **settings: Any) -> pa.Table:
    """A synthetic log, as exported `follow_up` days after its last click."""
    return SyntheticLogSource.of(settings).frame(follow_up)
