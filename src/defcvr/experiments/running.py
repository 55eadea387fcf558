"""Training a stack and writing its folders. A folder counts as finished once it has its records."""

import csv
import io
import os
import shutil
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import torch
import yaml

from defcvr import __version__
from defcvr.data.dataset import Dataset, Holdout, Source
from defcvr.data.table import Floats
from defcvr.errors import DefcvrError, NotApplicableError
from defcvr.experiments.evaluation import observed_rate, tested, validated
from defcvr.experiments.experiment import Experiment
from defcvr.experiments.jobs import CHECKPOINTS, JOB_FILE, Job, Search
from defcvr.files import atomic, fingerprint, write_json, write_text
from defcvr.methods import Fit, fit
from defcvr.model import Model
from defcvr.reports import tracking
from defcvr.reports.records import RECORDS_FILE, Record, write_records
from defcvr.reports.scores import cost
from defcvr.trial import Trial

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


load = _Loaded().data


def described(model: Model, experiment: Experiment, notes: Sequence[str]) -> Model:
    """The model, with how it was made and how its source's files are read."""
    about = {"defcvr": __version__, "method": experiment.recipe.name, "notes": list(notes)}
    return replace(model, about=about | {"reading": experiment.source.hints()})


def is_main_process() -> bool:
    """Under DDP, only this process prints and writes."""
    if torch.distributed.is_initialized():
        return torch.distributed.get_rank() == 0
    return not any(int(os.getenv(name, "0")) for name in ("RANK", "LOCAL_RANK", "NODE_RANK"))


def _train(experiment: Experiment, data: Dataset, trials: list[Trial], folder: Path) -> list[Fit]:
    checkpoints = folder / CHECKPOINTS / experiment.key()
    return fit(experiment.recipe, data, trials, experiment.training, experiment.seed, checkpoints)


def run_jobs(jobs: Sequence[Job]) -> list[tuple[Record, tuple[str, ...]]]:
    """Trains jobs of one experiment as one fit. Returns each one's record and notes."""
    experiment = jobs[0].experiment
    data, key = load(experiment), experiment.key()
    try:
        fits = _train(experiment, data, [job.trial for job in jobs], jobs[0].folder)
    except NotApplicableError as refusal:
        fits = [Fit(job.trial, str(refusal)) for job in jobs]
    if experiment.training.distributed and not is_main_process():
        return []
    results = [
        (_finish(job, key, data, one), one.notes) for job, one in zip(jobs, fits, strict=True)
    ]
    shutil.rmtree(jobs[0].folder / CHECKPOINTS, ignore_errors=True)
    return results


def _finish(job: Job, key: str, data: Dataset, result: Fit) -> Record:
    folder, experiment = job.folder, job.experiment
    record = validated(experiment, data, result)
    if result.failed and (folder / "metrics.json").exists():
        return record  # A failure leaves an earlier run in this folder as it was.
    # Whatever is left of an earlier run must not pass for this one's if writing is cut short.
    for name in (RECORDS_FILE, "metrics.json", "predictions.parquet"):
        (folder / name).unlink(missing_ok=True)
    for name, content in job.files.items():
        write_text(folder / name, yaml.dump(content, Dumper=_YAML, sort_keys=False))
    if result.curves:
        _write_curves(folder / "metrics.csv", result.curves)
    if not result.failed:
        described(result.model, experiment, data.notes + result.notes).save(folder / "model")
        if data.test is not None:
            cvr = result.model.cvr(data.test.codes)
            record = tested(experiment, data, record, cvr)
            _write_predictions(folder, data.test, cvr)
        write_json(folder / "metrics.json", record.metrics)
    write_json(
        folder / JOB_FILE, {"key": fingerprint(key, job.trial), "trial": asdict(result.trial)}
    )
    if job.wandb:
        tracking.log_job(job.wandb, folder, record, job.config, result.curves, job.group)
    write_records(folder, [record])
    return record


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
    with atomic(folder / "predictions.parquet") as scratch:
        pq.write_table(table, scratch, use_dictionary=table.column_names[:-1])


def run_search(search: Search) -> str | None:
    """Trains and records a study's stack, or returns why its method does not apply."""
    experiment, folder = search.experiment, search.folder
    data = load(experiment)
    if data.test is None:
        raise DefcvrError(
            "A study needs test rows, and this log has no clicks with final labels after the "
            "cut-off. Set dataset.as_of more than one window before the log ends."
        )
    try:
        fits = _train(experiment, data, search.trials, folder)
    except NotApplicableError as refusal:
        return str(refusal)
    records = [validated(experiment, data, one, auc=search.select == "val/auc") for one in fits]
    scored = [at for at, record in enumerate(records) if search.select in record.metrics]
    if scored:
        best = min(scored, key=lambda at: cost(search.select, records[at].metrics[search.select]))
        cvr = fits[best].model.cvr(data.test.codes)
        records[best] = tested(experiment, data, records[best], cvr)
        if search.keep_predictions:
            columns = {
                "label": data.test.label,
                "cvr": cvr,
                "constant": 0 * cvr + observed_rate(data),
            }
            columns["weight"] = 0 * cvr + (1 if data.test.weight is None else data.test.weight)
            with atomic(folder / "predictions.parquet") as scratch:
                pq.write_table(pa.table(columns), scratch)
    write_json(folder / JOB_FILE, {"key": search.key()})
    write_records(folder, map(search.labelled, records))
    shutil.rmtree(folder / CHECKPOINTS, ignore_errors=True)
    return None
