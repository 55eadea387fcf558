"""Training a stack and writing its folders. A folder counts as finished once it has its records."""

import csv
import io
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import torch
import yaml

from defcvr import __version__
from defcvr.config.trial import Trial
from defcvr.data.dataset import Dataset, Holdout, Source
from defcvr.data.table import Floats
from defcvr.errors import DefcvrError, NotApplicableError
from defcvr.experiments import checkpoints
from defcvr.experiments.evaluation import observed_rate, tested, validated
from defcvr.experiments.experiment import Experiment
from defcvr.experiments.inputs import inputs_of
from defcvr.experiments.jobs import JOB_FILE, PREDICTIONS_FILE, Job, Search, starts_as_main
from defcvr.methods import Fit, fit
from defcvr.reports import tracking
from defcvr.reports.records import RECORDS_FILE, Record, write_records
from defcvr.reports.scores import cost
from defcvr.serving.predictor import Predictor
from defcvr.system.files import fingerprint, write_json, write_text
from defcvr.system.folders import OutputFolder

_YAML = getattr(yaml, "CSafeDumper", yaml.SafeDumper)


@dataclass
class _Loaded:
    """The latest source and its latest draw. Stacks come in order of seed, so each loads once."""

    source: Source | None = None
    stamp: str = ""
    draw: tuple[int, Dataset] | None = None

    def data(self, experiment: Experiment) -> Dataset:
        stamp = experiment.source.stamp()
        if self.source is None or (self.source, self.stamp) != (experiment.source, stamp):
            self.source, self.stamp, self.draw = experiment.source, stamp, None
        if self.draw is None or self.draw[0] != experiment.seed:
            self.draw = None  # Frees the old draw before the new one is made.
            self.draw = experiment.seed, self.source.load(experiment.seed)
        return self.draw[1]


_loaded = _Loaded()
load = _loaded.data


def described(
    model: Predictor, experiment: Experiment, data: Dataset, notes: Sequence[str]
) -> Predictor:
    """The model, with how it was made and how its source's files are read."""
    about = {"defcvr": __version__, "method": experiment.recipe.name, "notes": list(notes)}
    return replace(model, about=about | data.provenance)


def _train(experiment: Experiment, data: Dataset, trials: list[Trial], folder: Path) -> list[Fit]:
    saved = checkpoints.folder(folder, experiment)
    return fit(experiment.recipe, data, trials, experiment.training, experiment.seed, saved)


def run_jobs(
    jobs: Sequence[Job], announce: Callable[..., None] = lambda *notes: None
) -> list[tuple[Record, tuple[str, ...]]]:
    """Trains jobs of one experiment as one fit. Returns each one's record and notes.

    Args:
        announce: Is given the source and the notes on its data, before training starts.
    """
    experiment, trials = jobs[0].experiment, [job.trial for job in jobs]
    with ExitStack() as locks:

        def lock() -> list[OutputFolder]:
            inputs = inputs_of(experiment.source)
            return [locks.enter_context(job.output(inputs)) for job in jobs]

        # Under DDP, only the first process locks the folder, prints and writes.
        outputs = lock() if starts_as_main(experiment.training) else []
        data, key = load(experiment), experiment.key()
        # An equal source may have read the data. It must not be read again to be described.
        source = _loaded.source or experiment.source
        jobs = [replace(job, experiment=replace(job.experiment, source=source)) for job in jobs]
        if data.test is not None:
            for output in outputs:
                output.check(PREDICTIONS_FILE)
        if outputs:
            announce(source, *data.notes)
        try:
            fits = _train(experiment, data, trials, jobs[0].folder)
        except NotApplicableError as refusal:
            fits = [Fit(job.trial, str(refusal)) for job in jobs]
        if experiment.training.distributed and torch.distributed.is_initialized():
            outputs = (outputs or lock()) if torch.distributed.get_rank() == 0 else []
        if not outputs:
            return []
        results = [
            (_finish(job, output, key, data, one), one.notes)
            for job, output, one in zip(jobs, outputs, fits, strict=True)
        ]
        checkpoints.remove(jobs[0].folder)
    return results


def _finish(job: Job, output: OutputFolder, key: str, data: Dataset, result: Fit) -> Record:
    experiment, record = job.experiment, validated(job.experiment, data, result)
    is_rerun, upload_error = (job.folder / "metrics.json").exists(), None
    if result.failed and is_rerun:
        return record  # A failure leaves an earlier run in this folder as it was.
    with output.replacing(last=RECORDS_FILE) as staged:
        for name, content in job.files.items():
            write_text(staged / name, content if isinstance(content, str) else _yaml(content))
        if result.curves:
            _write_curves(staged / "metrics.csv", result.curves)
        if not result.failed:
            described(result.model, experiment, data, data.notes + result.notes).save(
                staged / "model"
            )
            if data.test is not None:
                cvr = result.model.cvr(data.test.codes)
                record = tested(experiment, data, record, cvr)
                _write_predictions(staged, data.test, cvr)
            write_json(staged / "metrics.json", record.metrics)
        write_json(
            staged / JOB_FILE, {"key": fingerprint(key, job.trial), "trial": asdict(result.trial)}
        )
        try:
            if wandb := job.wandb:
                tracking.log_job(wandb, job.folder, record, job.config, result.curves, job.group)
            write_records(staged, [record])
        except DefcvrError as error:
            if is_rerun:
                raise
            upload_error = error  # The model is kept, in a folder that counts as unfinished.
    if upload_error:
        raise upload_error
    return record


def _yaml(content: Any) -> str:
    return yaml.dump(content, Dumper=_YAML, sort_keys=False)


def _write_curves(path: Path, curves: list[dict[str, float]]) -> None:
    text = io.StringIO()
    writer = csv.DictWriter(text, curves[0], lineterminator="\n")
    writer.writeheader()
    writer.writerows(curves)
    write_text(path, text.getvalue())


def _write_predictions(folder: Path, test: Holdout, cvr: Floats) -> None:
    table = test.identity
    for name, values in (("label", test.label.astype("int8")), ("cvr", cvr)):
        # A feature of the same name gives way, so that these two always mean the same.
        table = table.rename_columns([f"input_{n}" if n == name else n for n in table.column_names])
        table = table.append_column(name, pa.array(values))
    pq.write_table(table, folder / PREDICTIONS_FILE, use_dictionary=table.column_names[:-1])


def run_search(search: Search) -> str | None:
    """Trains and records a study's stack, or returns why its method does not apply."""
    experiment = search.experiment
    data = load(experiment)
    if data.test is None:
        raise DefcvrError(
            "A study needs test rows, and this log has no clicks with final labels after the "
            "cut-off. Set dataset.as_of more than one window before the log ends."
        )
    with search.output(inputs_of(experiment.source)) as output:
        try:
            fits = _train(experiment, data, search.trials, search.folder)
        except NotApplicableError as refusal:
            return str(refusal)
        with output.replacing(last=RECORDS_FILE) as staged:
            _write_search(staged, search, data, fits)
        checkpoints.remove(search.folder)
    return None


def _write_search(folder: Path, search: Search, data: Dataset, fits: list[Fit]) -> None:
    experiment, test = search.experiment, data.test
    assert test is not None
    records = [validated(experiment, data, one, auc=search.select == "val/auc") for one in fits]
    scored = [at for at, record in enumerate(records) if search.select in record.metrics]
    if scored:
        best = min(scored, key=lambda at: cost(search.select, records[at].metrics[search.select]))
        cvr = fits[best].model.cvr(test.codes)
        records[best] = tested(experiment, data, records[best], cvr)
        if search.keep_predictions:
            columns = {"label": test.label, "cvr": cvr, "constant": 0 * cvr + observed_rate(data)}
            columns["weight"] = 0 * cvr + (1 if test.weight is None else test.weight)
            pq.write_table(pa.table(columns), folder / PREDICTIONS_FILE)
    write_json(folder / JOB_FILE, {"key": search.key()})
    write_records(folder, map(search.labelled, records))
