"""One fit on a source, with nothing written."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from defcvr.config import presets
from defcvr.data.dataset import Dataset, Source
from defcvr.data.table import Floats
from defcvr.errors import DefcvrError
from defcvr.experiments.evaluation import tested, validated
from defcvr.experiments.experiment import Experiment
from defcvr.experiments.running import described
from defcvr.methods import Fit, fit

Config = Mapping[str, Any]
"""A method's composed settings, from Hydra or from `presets.compose`."""


def train(source: Source, config: Config) -> tuple[Experiment, Dataset, Fit]:
    """Gives the model that `defcvr train` stores for the same settings."""
    experiment, trial = Experiment.of(source, config), presets.trial_of(config)
    if experiment.training.distributed:
        raise DefcvrError("Only `defcvr train` runs on several processes. Use trainer=cpu or gpu.")
    data = source.load(experiment.seed)
    [result] = fit(experiment.recipe, data, [trial], experiment.training, experiment.seed)
    model = described(result.model, experiment, data, data.notes + result.notes)
    return experiment, data, replace(result, outcome=model)


def scored(experiment: Experiment, data: Dataset, result: Fit) -> tuple[Floats, dict[str, float]]:
    """The predictions for the test rows, if there are any, and the metrics of a run."""
    record = validated(experiment, data, result)
    if data.test is None:
        return np.empty(0), record.metrics
    cvr = result.model.cvr(data.test.codes)
    return cvr, tested(experiment, data, record, cvr).metrics
