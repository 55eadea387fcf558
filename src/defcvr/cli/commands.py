"""One function for each command. Each imports what it needs, so that none waits for the others."""

import sys
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from defcvr.cli import schemas
from defcvr.cli.arguments import config_folders
from defcvr.errors import DefcvrError
from defcvr.reports import tracking
from defcvr.reports.escape import one_line
from defcvr.reports.tables import ReportTable

_SHOWN = (
    "test/",
    "val/log_loss",
    "train/mislabel_ratio",
    "train/deadline",
    "train/fsiw_",
    "train/ips_",
    "train/epochs",
    "time/",
)


def _values(config: DictConfig) -> dict[str, Any]:
    return schemas.plain(config, HydraConfig.get().runtime.choices)


def _folder() -> Path:
    return Path(HydraConfig.get().runtime.output_dir)


def _say(*lines: str) -> None:
    for line in lines:
        print(one_line(line), flush=True)


def train(config: DictConfig) -> float:
    """Returns the validation log loss, for sweepers that optimise it."""
    hydra = HydraConfig.get()
    group = Path(hydra.sweep.dir).name if hydra.mode == RunMode.MULTIRUN else None
    job = schemas.job_of(config, hydra.runtime.choices, _folder(), group)
    if job.wandb:
        tracking.check(job.wandb)
    from defcvr.experiments import running

    data = running.load(job.experiment)
    if running.is_main_process():
        _say(*data.notes)
    for record, notes in running.run_jobs([job]):
        if record.error:
            raise DefcvrError(record.error)
        _say(*notes)
        rows = [
            [k, v] for start in _SHOWN for k, v in record.metrics.items() if k.startswith(start)
        ]
        source = job.experiment.source
        table = ReportTable(
            [f"{record.method} on {source.name}", "value"], rows, note=source.credit
        )
        print(f"\n{table.text()}\nWritten to {job.folder}")
        return record.metrics["val/log_loss"]
    return float("nan")


def compare(config: DictConfig) -> None:
    from defcvr.experiments.design import Design, Plan
    from defcvr.experiments.study import run_study

    values = _values(config)
    if wandb := schemas.wandb_of(values):
        tracking.check(wandb)
    plan = Plan(
        Design.of(values["study"]),
        schemas.source_of(config, values),
        values["grid"],
        _folder(),
        {group: values[group] for group in ("trainer", "metrics")},
        config_folders(sys.argv),
    )
    result = run_study(plan, values["workers"])
    print(f"{result.text}\nWritten to {result.page}")
    if wandb and (address := tracking.log_study(wandb, result, plan.folder)):
        print(address)


def report(config: DictConfig) -> None:
    from defcvr.reports.report import build_report

    elsewhere = any(o.startswith("hydra.run.dir=") for o in HydraConfig.get().overrides.hydra)
    result = build_report(Path(config.folder).expanduser(), _folder() if elsewhere else None)
    print(f"{result.text}\nWritten to {result.page}")


def dashboard(config: DictConfig) -> None:
    from defcvr.reports.dashboard import save_dashboard

    print(save_dashboard(config.project, config.entity))
