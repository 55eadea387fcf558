"""Estimators: each fits a `Dataset`, and gives a `Predictor` for each trial."""

import time
from collections.abc import Sequence
from dataclasses import replace
from importlib import import_module
from typing import TYPE_CHECKING, Any

from defcvr.config.recipe import Recipe
from defcvr.config.trial import Trial
from defcvr.data.dataset import Dataset
from defcvr.estimators.base import Estimator, Fit, FitContext
from defcvr.serving.predictor import Predictor, describe
from defcvr.serving.profile import summarise

if TYPE_CHECKING:
    from defcvr.estimators.auto import Auto
    from defcvr.estimators.boosted.estimator import BoostedTrees
    from defcvr.estimators.counting import Counting
    from defcvr.estimators.neural import Neural

__all__ = ["Auto", "BoostedTrees", "Counting", "Estimator", "Fit", "FitContext", "Neural", "fit"]
_MODULES = {
    "Auto": "auto",
    "BoostedTrees": "boosted.estimator",
    "Counting": "counting",
    "Neural": "neural",
}
_NETWORKS = ("backbone", "censored")
"""The kinds of a model's parts that are torch modules, and may have a NumPy form."""


def __getattr__(name: str) -> Any:
    """Each estimator is imported at its first use, so that none waits for another's libraries."""
    if name not in _MODULES:
        raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def fit(
    recipe: Recipe, data: Dataset, trials: Sequence[Trial], context: FitContext | None = None
) -> list[Fit]:
    """Fits each trial with the recipe's estimator; `Neural` runs a LightningModule."""
    estimator = _estimator(recipe)
    started = time.perf_counter()
    results = estimator.fit(data, trials, context or FitContext())
    seconds = (time.perf_counter() - started) / len(results)
    profile = summarise(data)

    def completed(result: Fit) -> Fit:
        result = replace(result, facts=result.facts | {"time/fit_s": seconds})
        if result.failed:
            return result
        about = describe(recipe.name, data, result.notes) | {"profile": profile}
        return replace(result, outcome=replace(_in_numpy(result.model), about=about))

    return [completed(result) for result in results]


def _estimator(recipe: Recipe) -> Estimator:
    if issubclass(recipe.method.resolve(object), Estimator):
        return recipe.method.build(Estimator, recipe)
    from defcvr.estimators.neural import Neural

    return Neural(recipe)


def _in_numpy(model: Predictor) -> Predictor:
    """The conversion imports torch, so it is left out where there is nothing to convert."""
    if not any(part and part.kind in _NETWORKS for part in (*model.members, model.delay)):
        return model
    from defcvr.serving.conversion import in_numpy

    return in_numpy(model)
