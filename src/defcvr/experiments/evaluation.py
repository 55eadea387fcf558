"""Fitting trials and scoring them. This is the only place where a run reads test labels."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from defcvr.config import presets
from defcvr.config.recipe import Config, Recipe
from defcvr.config.trainer import TrainerConfig
from defcvr.config.trial import Trial
from defcvr.data.dataset import Dataset, Loader, Source
from defcvr.data.table import Floats
from defcvr.errors import DefcvrError, NotApplicableError
from defcvr.estimators import Estimator, Fit, FitContext, fit
from defcvr.estimators.value import ValueModel
from defcvr.experiments import checkpoints
from defcvr.experiments.experiment import Experiment
from defcvr.experiments.jobs import TuningJob
from defcvr.metrics import scores
from defcvr.metrics.ranking import Ranking
from defcvr.reports.records import Record
from defcvr.reports.trials import best_trials


@dataclass(frozen=True)
class ScoredFit:
    """A trial's fit, its record, and its predictions for the test rows if it was tested."""

    fit: Fit
    record: Record
    cvr: Floats | None = None


def fit_and_score(
    experiment: Experiment,
    data: Dataset,
    trials: Sequence[Trial],
    saved: Path | None = None,
    loggers: Sequence[Any] = (),
    choices: Any = None,
) -> Iterator[ScoredFit]:
    """Trains the trials now, and tests each when its turn comes, to hold few predictions at once.

    Args:
        saved: The folder for checkpoints.
        choices: As in `FitContext`.
    """
    results = _fit_and_validate(experiment, data, trials, saved, loggers, True, choices)
    return (_tested(experiment, data, result) for result in results)


def tune_and_score(
    job: TuningJob, data: Dataset, loggers: Sequence[Any] = ()
) -> tuple[list[Record], Floats | None]:
    """Every trial's record, and the test predictions of the best on validation data.

    No other trial is tested, and between stacks only the best model so far is held.

    Raises:
        NotApplicableError: If no stack applies to the data. Otherwise their trials have failed.
    """
    records: list[Record] = []
    refusals = []
    best: tuple[Experiment, ScoredFit] | None = None
    for experiment, trials in job.stacks:
        saved, with_auc = checkpoints.folder(job.folder, experiment), job.select == "val/auc"
        try:
            results = _fit_and_validate(experiment, data, trials, saved, loggers, with_auc)
        except NotApplicableError as refusal:
            refusals.append(refusal)
            records += [record_of(experiment, trial, str(refusal)) for trial in trials]
            continue
        records += [result.record for result in results]
        for leader in best_trials(records, job.select)[:1]:
            best = next(((experiment, r) for r in results if r.record is leader), best)
    if len(refusals) == len(job.stacks):
        raise refusals[0]
    if best is None:
        return records, None
    experiment, chosen = best
    tested = _tested(experiment, data, chosen)
    return [tested.record if each is chosen.record else each for each in records], tested.cvr


def _fit_and_validate(
    experiment: Experiment,
    data: Dataset,
    trials: Sequence[Trial],
    saved: Path | None,
    loggers: Sequence[Any],
    with_auc: bool,
    choices: Any = None,
) -> list[ScoredFit]:
    loggers = [*filter(None, loggers)]
    context = FitContext(experiment.training, experiment.seed, saved, loggers, choices)
    fits = _with_value(fit(experiment.recipe, data, trials, context), data)
    with_auc = with_auc and data.unbiased_validation  # It needs final labels.
    return [ScoredFit(one, _validated(experiment, data, one, with_auc)) for one in fits]


def _with_value(fits: list[Fit], data: Dataset) -> list[Fit]:
    """Gives each model the value of a conversion, which does not depend on the method."""
    if data.orders is None:
        return fits
    value = (ValueModel.fit(data.orders, data.encoder, data.clock.window).net(data.curve),)
    return [f if f.failed else replace(f, outcome=replace(f.model, value=value)) for f in fits]


def fit_one(
    source: Source, config: Config, opened: Loader | None = None, choices: Any = None
) -> ScoredFit:
    """What `defcvr train` would store for this composed config, with nothing written.

    Args:
        opened: What `source.open()` gave, if the caller has read it.
        choices: As in `FitContext`.
    """
    experiment = Experiment.of(source, config)
    if experiment.training.distributed:
        raise DefcvrError("Only `defcvr train` runs on several processes. Use trainer=cpu or gpu.")
    data = (opened or source).load(experiment.seed)
    [result] = fit_and_score(experiment, data, [presets.trial_of(config)], choices=choices)
    if result.record.error:
        raise DefcvrError(result.record.error)
    return result


def is_thread_safe(config: Config) -> bool:
    """Whether `fit_one` may run with this config beside another, in threads."""
    recipe, trainer = Recipe.of(config), TrainerConfig.of(config.get("trainer", {}))
    kind = recipe.method.resolve(object)
    return issubclass(kind, Estimator) and kind.is_thread_safe(
        recipe, presets.trial_of(config), trainer
    )


def record_of(experiment: Experiment, trial: Trial, error: str | None = None) -> Record:
    """The trial's record, without scores."""
    settings = {name: value for name, value in asdict(trial).items() if name != "seed"}
    settings |= experiment.settings
    name, seed = experiment.recipe.name, experiment.seed
    return Record(name, seed, settings, experiment.protocol, {}, error=error)


def _validated(experiment: Experiment, data: Dataset, fit: Fit, with_auc: bool) -> Record:
    if isinstance(fit.outcome, str):
        return record_of(experiment, fit.trial, error=fit.outcome)
    metrics = data.facts | fit.facts
    if with_auc:
        auc = Ranking(fit.model.cvr(data.validation.wide_codes()), data.validation.converted).auc()
        if len(auc):
            metrics["val/auc"] = float(auc[0])
    return replace(record_of(experiment, fit.trial), metrics=metrics)


def _tested(experiment: Experiment, data: Dataset, result: ScoredFit) -> ScoredFit:
    if (test := data.test) is None or result.record.error:
        return result
    cvr, scoring = test.apply(result.fit.model.cvr), experiment.scoring
    found = scores.all_scores(cvr, test.label, test.weight, test.user, scoring, test.top_k)
    baseline = np.average(scores.log_losses(observed_rate(data), test.label), weights=test.weight)
    found["normalized_log_loss"] = scores.normalized_log_loss(found["log_loss"], float(baseline))
    if test.true_cvr is not None:
        found |= scores.truth_scores(cvr, test.true_cvr)
    predicted, actual, _ = scores.reliability(cvr, test.label, test.weight, scoring.bins)
    record = replace(
        result.record,
        metrics={f"test/{name}": value for name, value in found.items()} | result.record.metrics,
        reliability=list(zip(predicted.tolist(), actual.tolist(), strict=True)),
    )
    return ScoredFit(result.fit, record, cvr)


def observed_rate(data: Dataset) -> float:
    """The constant prediction that normalised log loss is measured against."""
    return float(np.average(data.train.converted, weights=data.train.weight))
