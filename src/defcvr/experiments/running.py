"""Training jobs and writing their folders. A folder counts as finished once it has its records."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import yaml

from defcvr.data.dataset import Dataset, Holdout, Loader
from defcvr.data.table import Floats
from defcvr.errors import DefcvrError, NotApplicableError
from defcvr.estimators import Fit
from defcvr.experiments import checkpoints
from defcvr.experiments.evaluation import (
    ScoredFit,
    fit_and_score,
    observed_rate,
    record_of,
    tune_and_score,
)
from defcvr.experiments.experiment import Experiment
from defcvr.experiments.inputs import inputs_of, opened
from defcvr.experiments.jobs import JOB_FILE, PREDICTIONS_FILE, Job, TuningJob, starts_as_main
from defcvr.experiments.loggers import JobLog, callbacks_logger, open_log
from defcvr.reports.records import RECORDS_FILE, Record, write_records
from defcvr.reports.tables import ReportTable
from defcvr.serving import storage
from defcvr.system.files import write_json, write_text
from defcvr.system.folders import OutputFolder

_YAML = getattr(yaml, "CSafeDumper", yaml.SafeDumper)


@dataclass
class _Loaded:
    """The latest draw. Fits come in order of seed, so each loads once."""

    loader: Loader | None = None
    draw: tuple[int, Dataset] | None = None

    def data(self, experiment: Experiment) -> Dataset:
        loader = opened(experiment.source)
        if loader is not self.loader:
            self.loader, self.draw = loader, None
        if self.draw is None or self.draw[0] != experiment.seed:
            self.draw = None  # Frees the old draw before the new one is made.
            self.draw = experiment.seed, loader.load(experiment.seed)
        return self.draw[1]


_loaded = _Loaded()


def run_jobs(
    jobs: Sequence[Job], announce: Callable[..., None] = lambda *notes: None
) -> list[tuple[Record, tuple[str, ...]]]:
    """Trains jobs of one experiment as one fit. Returns each one's record and notes.

    Args:
        announce: Is given the opened source and the notes on its data, before training starts.
    """
    experiment = jobs[0].experiment
    with ExitStack() as cleanup:

        def lock() -> list[OutputFolder]:
            inputs = inputs_of(experiment.source)
            return [cleanup.enter_context(job.output(inputs)) for job in jobs]

        # Under DDP, only the first process locks the folder, prints, logs and writes.
        is_main = starts_as_main(experiment.training)
        outputs = lock() if is_main else []
        data = _loaded.data(experiment)
        if data.test is not None:
            for output in outputs:
                output.check(PREDICTIONS_FILE)
        if is_main:
            announce(_loaded.loader, *data.notes)
        logs = [open_log(job if is_main else replace(job, logger=None), cleanup) for job in jobs]
        results = _train(jobs, data, [log.logger for log in logs])
        if experiment.training.distributed:
            from torch import distributed

            if distributed.is_initialized():
                outputs = (outputs or lock()) if distributed.get_rank() == 0 else []
        if not outputs:
            return []
        finished = []
        for job, output, log, result in zip(jobs, outputs, logs, results, strict=True):
            _write_job(job, output, data, result, log)
            finished.append((result.record, result.fit.notes))
        checkpoints.remove(jobs[0].folder)
    return finished


def _train(jobs: Sequence[Job], data: Dataset, loggers: list[Any]) -> Iterable[ScoredFit]:
    """A method that does not apply to the data fails each of the jobs."""
    experiment, trials = jobs[0].experiment, [job.trial for job in jobs]
    saved = checkpoints.folder(jobs[0].folder, experiment)
    try:
        return fit_and_score(experiment, data, trials, saved, loggers)
    except NotApplicableError as refusal:
        reason = str(refusal)
        return [ScoredFit(Fit(t, reason), record_of(experiment, t, reason)) for t in trials]


def _write_job(
    job: Job, output: OutputFolder, data: Dataset, result: ScoredFit, log: JobLog
) -> None:
    fit, record = result.fit, result.record
    is_rerun, upload_error = (job.folder / "metrics.json").exists(), None
    if fit.failed and is_rerun:
        return  # A failure leaves an earlier run in this folder as it was.
    with output.replacing(last=RECORDS_FILE) as staged:
        for name, content in job.files.items():
            write_text(staged / name, content if isinstance(content, str) else _yaml(content))
        if fit.curves:
            write_text(staged / "metrics.csv", ReportTable.from_dicts(fit.curves).csv())
        if not fit.failed:
            storage.save(fit.model, staged / "model")
            write_json(staged / "metrics.json", record.metrics)
        if data.test is not None and result.cvr is not None:
            _write_predictions(staged, data.test, result.cvr)
        write_json(staged / JOB_FILE, {"key": job.key(), "trial": asdict(fit.trial)})
        try:
            log.finish(record)
            write_records(staged, [record])
        except DefcvrError as error:
            if is_rerun:
                raise
            upload_error = error  # The model is kept, in a folder that counts as unfinished.
    if upload_error:
        raise upload_error


def _yaml(content: Any) -> str:
    return yaml.dump(content, Dumper=_YAML, sort_keys=False)


def _write_predictions(folder: Path, test: Holdout, cvr: Floats) -> None:
    table = test.identity
    for name, values in (("label", test.label.astype("int8")), ("cvr", cvr)):
        # A feature of the same name gives way, so that these two always mean the same.
        table = table.rename_columns([f"input_{n}" if n == name else n for n in table.column_names])
        table = table.append_column(name, pa.array(values))
    pq.write_table(table, folder / PREDICTIONS_FILE, use_dictionary=table.column_names[:-1])


def run_tuning_job(job: TuningJob) -> str | None:
    """Trains and records a study's job, or returns why its method does not apply."""
    experiment = job.experiment
    data = _loaded.data(experiment)
    if data.test is None:
        raise DefcvrError(
            "A study needs test rows, and this log has no clicks with final labels after the "
            "cut-off. Set dataset.as_of more than one window before the log ends."
        )
    with job.output(inputs_of(experiment.source)) as output:
        try:
            records, cvr = tune_and_score(job, data, [callbacks_logger(job)])
        except NotApplicableError as refusal:
            return str(refusal)
        with output.replacing(last=RECORDS_FILE) as staged:
            if job.keep_predictions and cvr is not None:
                _write_for_pooling(staged, data.test, cvr, observed_rate(data))
            write_json(staged / JOB_FILE, {"key": job.key()})
            write_records(staged, map(job.labelled, records))
        checkpoints.remove(job.folder)
    return None


def _write_for_pooling(folder: Path, test: Holdout, cvr: Floats, constant: float) -> None:
    weight = np.ones(len(cvr)) if test.weight is None else test.weight.astype(np.float64)
    columns = {"label": test.label, "cvr": cvr, "constant": np.full(len(cvr), constant)}
    pq.write_table(pa.table(columns | {"weight": weight}), folder / PREDICTIONS_FILE)
