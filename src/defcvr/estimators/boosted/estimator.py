"""`method=lightgbm`: which rows the trees learn from, and for how many rounds."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from defcvr.config.recipe import Recipe
from defcvr.config.settings import Count
from defcvr.config.trainer import TrainerConfig
from defcvr.config.trial import Trial
from defcvr.data.dataset import Dataset
from defcvr.data.weights import evidence_weights
from defcvr.errors import DefcvrError, NotApplicableError, counted, suggest
from defcvr.estimators.base import (
    UNCORRECTED,
    Estimator,
    Fit,
    FitContext,
    untrained_setup,
    unused_columns,
)
from defcvr.estimators.boosted.growing import FIXED, PARAMETERS, grow
from defcvr.estimators.delay_use import DelayUse
from defcvr.estimators.likelihood import Rows
from defcvr.estimators.replay import replayed
from defcvr.serving.predictor import Predictor
from defcvr.system.threads import lightgbm_threads

_MOST_ROUNDS = 2000
"""Enough for the lowest learning rate of the grids."""
_REPLAYED_ROWS = 1_000_000
"""The rounds are chosen on a sample of this size, so that the time does not grow with the log."""
_WORTH_A_REFIT = 0.05
"""Validation rows that are a smaller share of the training rows are not worth another fit."""
_ROUNDS_PER_ROW = 10
"""Of the curves."""
_SET_ELSEWHERE = {
    "learning_rate": "lr",
    "num_leaves": "method.leaves",
    "num_iterations": "method.rounds",
    "early_stopping_round": "method.rounds",
    "categorical_feature": "dataset.categorical",
    "seed": "seed",
}


class BoostedTrees(Estimator):
    """LightGBM on the rows, labels and weights that the recipe's corrections give.

    A trial's `lr` is the learning rate, and its `weight_decay` times the clicks is `lambda_l2`.

    Args:
        leaves: At most, in a tree.
        rounds: None chooses them on later clicks, or else on the validation rows.
        parameters: Any others of LightGBM's.
    """

    def __init__(
        self,
        recipe: Recipe,
        *,
        leaves: Annotated[int, Field(ge=2, le=4096)] | None,
        rounds: Count | None,
        parameters: dict[str, Any],
    ) -> None:
        super().__init__(recipe)
        if not _plain_delay(recipe):
            _refuse_other_parts(recipe)
        if recipe.scheduler or recipe.callbacks:
            raise NotApplicableError(
                "Trees train without Lightning. Remove scheduler= and callbacks=."
            )
        _check_parameters(parameters)
        self.rounds = rounds
        self.parameters = PARAMETERS | parameters | ({"num_leaves": leaves} if leaves else {})

    def fit(self, data: Dataset, trials: Sequence[Trial], context: FitContext) -> list[Fit]:
        lightgbm_threads(1)  # Explains a LightGBM that cannot be imported.
        from lightgbm.basic import LightGBMError

        train, facts, notes = self._prepared(data)
        replay, whole = self._replay(data), self._with_validation(data)
        fits = []
        for trial in trials:
            try:
                fit = self._fit(data, trial, train, replay, whole)
            except LightGBMError as error:
                reason = re.sub(r" at /\S+, line .*", "", str(error).strip())
                raise DefcvrError(f"LightGBM refuses method.parameters: {reason}") from None
            fits.append(replace(fit, facts=facts | fit.facts, notes=(*fit.notes, *notes)))
        logged = fits if len(context.loggers) == len(fits) else [min(fits, key=lambda f: f.score)]
        for logger, fit in zip(context.loggers, logged, strict=False):
            fit.log_to(logger)
        return fits

    @classmethod
    def is_thread_safe(cls, recipe: Recipe, trial: Trial, trainer: TrainerConfig) -> bool:
        return bool(_plain_delay(recipe))

    def _prepared(self, data: Dataset) -> tuple[Rows, dict[str, float], tuple[str, ...]]:
        """The rows to train on, and the facts and notes of the parts that made them."""
        if use := _plain_delay(self.recipe):
            table = replace(use.rows(data), propensity=None)
            arrived = data.curve.arrived(table.elapsed) if use.corrects else np.ones(len(table))
            facts: dict[str, float] = {"train/mature_rows": len(table)} if use.is_mature else {}
            rows = Rows(table, arrived.astype(np.float32), evidence_weights(table))
            return rows, facts, unused_columns(self.recipe, False, data)
        from defcvr.delays import Delay
        from defcvr.selection.base import Selection, training_rows

        setup = untrained_setup(self.recipe, data)
        delay = self.recipe.delay.build(Delay, setup)
        selection = self.recipe.selection.build(Selection, setup)
        table = training_rows(data, delay, selection)
        arrived = table.columns.get("arrived", np.ones(len(table), np.float32))
        rows = Rows(table, arrived, evidence_weights(table) * table.columns.get("fsiw_weight", 1))
        unused = unused_columns(self.recipe, selection.takes_given, data)
        return rows, delay.facts | selection.facts, unused

    def _replay(self, data: Dataset) -> tuple[Rows, Rows] | None:
        """The rows as of an earlier day and the later clicks, if the rounds are chosen so."""
        if not (self.rounds or data.unbiased_validation):
            with suppress(NotApplicableError):  # Such as no mature row yet, on the earlier day.
                if replay := replayed(data.sampled(_REPLAYED_ROWS)):
                    return self._prepared(replay)[0], Rows.held_out(replay.validation, data)
        return None

    def _with_validation(self, data: Dataset) -> Rows | None:
        """The rows of a last fit, if the validation rows are of use in training."""
        if not data.unbiased_validation and len(data.validation) > _WORTH_A_REFIT * len(data.train):
            with suppress(NotApplicableError):  # The oracle lacks their eventual labels.
                return self._prepared(data.with_validation_in_training())[0]
        return None

    def _fit(
        self,
        data: Dataset,
        trial: Trial,
        train: Rows,
        replay: tuple[Rows, Rows] | None,
        whole: Rows | None,
    ) -> Fit:
        parameters, clicks = self.parameters | {"seed": trial.seed % 2**31}, train.weight.sum()
        if trial.lr is not None:
            parameters["learning_rate"] = trial.lr
        if trial.weight_decay is not None:
            parameters["lambda_l2"] = float(trial.weight_decay * clicks)
        decay = float(parameters["lambda_l2"] / clicks)
        if trial.weight_decay is None:
            trial = replace(trial, weight_decay=decay)

        def grown(rows: Rows, *arguments: Any, **keywords: Any) -> Any:
            given = data.encoder, rows.table, rows.arrived, rows.weight, parameters
            return grow(*given, *arguments, **keywords)

        rounds, reason, validation = self.rounds, "as set", Rows.held_out(data.validation, data)
        if replay:
            earlier, later = replay
            rounds = int(np.argmin(grown(earlier, _MOST_ROUNDS, later)[1]))
            reason = "chosen on later clicks"
        if rounds is None:
            trees, curve = grown(train, _MOST_ROUNDS, validation)
            rounds, reason = int(np.argmin(curve)), "chosen on the validation rows"
        else:
            trees, curve = grown(train, rounds, validation, patience=None)
            rounds = len(curve) - 1
        if whole:  # This fit sees the validation rows, so the score stays that of the one before.
            trees, _ = grown(whole, rounds)
        shown = sorted({*range(0, len(curve), _ROUNDS_PER_ROW), rounds})
        return Fit(
            replace(trial, lr=parameters["learning_rate"]),
            Predictor(data.encoder, data.curve, (trees,)),
            {"train/rounds": rounds, "val/log_loss": curve[rounds]},
            [{"epoch": done, "val/log_loss": curve[done]} for done in shown],
            (f"Model: boosted trees, {counted(rounds, 'round')}, {reason}.",),
        )


def _plain_delay(recipe: Recipe) -> DelayUse | None:
    """The delay's use, if the corrections are so plain that no torch module need be built."""
    use = DelayUse.usual(recipe) if recipe.selection.config() == UNCORRECTED else None
    return use if use and not use.by_fields else None


def _refuse_other_parts(recipe: Recipe) -> None:
    """A part will do if its formula is one of those that `Rows` can express."""
    from defcvr.delays import FSIW, ULC, Delay, SharedCurve
    from defcvr.selection import IPS, SNIPS, Selection

    if recipe.delay.resolve(Delay).loss not in (Delay.loss, SharedCurve.loss, FSIW.loss, ULC.loss):
        raise NotApplicableError(
            "Trees cannot train with this delay correction, whose loss needs gradient descent. "
            "Use delay=curve, none, mature, oracle, fsiw or ulc."
        )
    if recipe.selection.resolve(Selection).risk not in (Selection.risk, IPS.risk, SNIPS.risk):
        raise NotApplicableError(
            "Trees correct selection by row weights only. Use selection=none, ips or snips."
        )


def _check_parameters(parameters: Mapping[str, Any]) -> None:
    """LightGBM would ignore a mistyped name, and an alias of a name that we set."""
    if not parameters:
        return
    quiet = {"verbosity": -1, "num_threads": lightgbm_threads(1)}
    import lightgbm

    empty = lightgbm.Booster(quiet, lightgbm.Dataset(np.zeros((1, 1)), [0], params=quiet))
    known = re.findall(r"^\[(\w+): ", empty.model_to_string(), re.MULTILINE)
    for name, value in parameters.items():
        setting = f"method.parameters.{name}"
        if name in _SET_ELSEWHERE:
            raise DefcvrError(f"Set {_SET_ELSEWHERE[name]} in place of {setting}.")
        if name in FIXED:
            raise DefcvrError(f"{setting} cannot be changed. Remove it.")
        if name not in known:
            raise DefcvrError(
                f"{setting} is not the main name of a LightGBM parameter. {suggest(name, known)}"
            )
        if name in PARAMETERS and not (isinstance(value, int | float) and 0 <= value < np.inf):
            raise DefcvrError(f"{setting}={value} is not valid: give a number, 0 or more.")
