"""The Lightning logger that a job's curves go to while it trains."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from defcvr.experiments.evaluation import record_of
from defcvr.experiments.jobs import Job, TuningJob
from defcvr.reports import tracking
from defcvr.reports.records import Record

if TYPE_CHECKING:  # A job without a logger does not wait for Lightning.
    from pytorch_lightning.loggers import Logger


@dataclass(frozen=True)
class JobLog:
    """A job's logger, if it has one, and what to call with the job's record at the end."""

    logger: "Logger | None"
    finish: Callable[[Record], None] = lambda record: None


def open_log(job: Job, cleanup: ExitStack) -> JobLog:
    """`cleanup` closes a W&B run, as failed, if the job does not come to its end."""
    if job.logger is None:
        return JobLog(callbacks_logger(job))
    from pytorch_lightning.loggers import Logger, WandbLogger

    if isinstance(job.logger, tracking.WandbSettings):
        planned = record_of(job.experiment, job.trial)
        run = tracking.start_job(job.logger, job.folder, planned, job.config, job.group)
        cleanup.callback(run.finish, exit_code=1)
        return JobLog(
            WandbLogger(experiment=run, save_dir=job.folder), partial(tracking.finish_job, run)
        )
    logger = job.logger.build_stock(Logger, save_dir=str(job.folder))

    def finish(record: Record) -> None:
        logger.log_metrics({k: v for k, v in record.metrics.items() if k.startswith("test/")})
        logger.finalize("failed" if record.error else "success")

    return JobLog(logger, finish)


def callbacks_logger(job: Job | TuningJob) -> "Logger | None":
    """A place in the run's folder for the user's callbacks to write to, if there are any."""
    if not job.experiment.recipe.callbacks:
        return None
    from pytorch_lightning.loggers import CSVLogger

    return CSVLogger(job.folder)
