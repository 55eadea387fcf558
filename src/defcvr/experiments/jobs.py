"""Units of work: a job has a folder of its own, and a stack of jobs is one fit."""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from defcvr.errors import DefcvrError
from defcvr.experiments.experiment import Experiment
from defcvr.files import fingerprint
from defcvr.reports.records import RECORDS_FILE, Record, Scalar
from defcvr.reports.tracking import WandbSettings
from defcvr.trial import Trial

JOB_FILE = "job.json"
CHECKPOINTS = ".checkpoints"


@dataclass(frozen=True)
class Job:
    """One trial, with the ordinary outputs of a run.

    Attributes:
        config: The whole configuration, in plain values, for the record.
        files: Further YAML files to write, by their paths within the folder.
        group: The sweep's name in W&B.
    """

    experiment: Experiment
    trial: Trial
    folder: Path
    config: dict[str, Any] = field(default_factory=dict)
    wandb: WandbSettings | None = None
    files: dict[str, Any] = field(default_factory=dict)
    group: str | None = None


@dataclass(frozen=True)
class Search:
    """A study's trials of one method on one seed. Only the best on validation data is tested.

    Attributes:
        name: The method's name in the study.
        protocol: The study's, without the keys that `condition` varies.
        replicate: What stands as the seed in results: the seed, or the number of a rolling day.
        keep_predictions: Whether the best trial's test predictions are written.
    """

    experiment: Experiment
    trials: list[Trial]
    folder: Path
    name: str
    protocol: dict[str, Scalar]
    condition: dict[str, Scalar]
    replicate: int
    select: str
    keep_predictions: bool = False

    def key(self) -> str:
        return fingerprint(self.experiment.key(), self.trials, self.select)

    def labelled(self, record: Record) -> Record:
        """A trial's record, as the study's report needs it."""
        settings = {k: v for k, v in record.settings.items() if k not in self.condition}
        record = replace(record, method=self.name, seed=self.replicate, settings=settings)
        return replace(record, protocol=self.protocol, condition=self.condition)


def finished_as(folder: Path) -> str | None:
    """The key of the work that was finished in a folder, if any was."""
    if not ((folder / RECORDS_FILE).is_file() and (folder / JOB_FILE).is_file()):
        return None
    try:
        return json.loads((folder / JOB_FILE).read_bytes())["key"]
    except (ValueError, KeyError, TypeError):
        raise DefcvrError(
            f"{folder / JOB_FILE} is damaged. Remove it, and that job will be run again."
        ) from None
