"""Scoring a trained trial. This is the only place where test labels are read."""

from dataclasses import asdict, replace

import numpy as np
import torch

from defcvr.data.dataset import Dataset
from defcvr.data.table import Flags, Floats, Index
from defcvr.experiments.experiment import Experiment
from defcvr.methods import Fit
from defcvr.metrics import scores
from defcvr.metrics.metric import CVRMetrics
from defcvr.metrics.ranking import Ranking
from defcvr.reports.records import Record


def validated(experiment: Experiment, data: Dataset, fit: Fit, auc: bool = True) -> Record:
    """The trial's record, without test scores. Validation AUC needs final labels."""
    settings = {name: value for name, value in asdict(fit.trial).items() if name != "seed"}
    record = Record(
        experiment.recipe.name,
        experiment.seed,
        settings | experiment.settings,
        experiment.protocol,
        {},
    )
    if isinstance(fit.outcome, str):
        return replace(record, error=fit.outcome)
    metrics = data.facts | fit.facts
    if auc and data.unbiased_validation:
        ranking = Ranking(fit.model.cvr(data.validation.codes()), data.validation.converted)
        for value in ranking.auc():
            metrics["val/auc"] = float(value)
    return replace(record, metrics=metrics)


def tested(experiment: Experiment, data: Dataset, record: Record, cvr: Floats) -> Record:
    """The record, with the scores of the test predictions `cvr`."""
    test, scoring = data.test, experiment.scoring
    assert test is not None
    metric = CVRMetrics(scoring, test.top_k, sync=False)
    metric.update(
        torch.tensor(cvr), torch.tensor(test.label), *map(_tensor, (test.weight, test.user))
    )
    found = {name: value.item() for name, value in metric.compute().items()}
    baseline = np.average(scores.log_losses(observed_rate(data), test.label), weights=test.weight)
    found["normalized_log_loss"] = scores.normalized_log_loss(found["log_loss"], float(baseline))
    if test.true_cvr is not None:
        found |= scores.truth_scores(cvr, test.true_cvr)
    predicted, actual, _ = scores.reliability(cvr, test.label, test.weight, scoring.bins)
    return replace(
        record,
        metrics={f"test/{name}": value for name, value in found.items()} | record.metrics,
        reliability=list(zip(predicted.tolist(), actual.tolist(), strict=True)),
    )


def observed_rate(data: Dataset) -> float:
    """The constant prediction that normalised log loss is measured against."""
    return float(np.average(data.train.converted, weights=data.train.weight))


def _tensor(values: Floats | Flags | Index | None) -> torch.Tensor | None:
    return None if values is None else torch.tensor(values)
