"""What the fused launcher does: from Hydra's overrides to jobs, and from stacks to workers."""

import copy
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobStatus
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf, open_dict, read_write

from defcvr.cli import configs, schemas
from defcvr.config.presets import TRIAL_KEYS
from defcvr.errors import DefcvrError
from defcvr.experiments.jobs import Job
from defcvr.experiments.sweep import missing_stacks, run_sweep
from defcvr.experiments.workers import run_stack
from defcvr.reports import tracking
from defcvr.reports.records import RECORDS_FILE, read_records
from defcvr.reports.summary import summarise_sweep
from defcvr.system.files import write_text
from defcvr.system.folders import OutputFolder

_MOST_JOBS = 100_000
_SWEEP_FILE = "multirun.yaml"


def refuse_endless(arguments: list[str], context: HydraContext | None) -> None:
    parser = OverridesParser.create(context.config_loader if context else None)
    swept = [o for o in parser.parse_overrides(arguments) if o.is_discrete_sweep()]
    sizes = [len([*islice(o.sweep_string_iterator(), _MOST_JOBS + 1)]) for o in swept]
    if math.prod(sizes) > _MOST_JOBS:
        raise DefcvrError(
            f"A sweep may have {_MOST_JOBS:,} jobs. Split this one, or use fewer values."
        )


@contextmanager
def sweep_folder(config: DictConfig) -> Iterator[None]:
    """Locks the sweep's folder. An earlier sweep's config is replaced only if this one ends."""
    text = OmegaConf.to_yaml(config)
    with OutputFolder(Path(config.hydra.sweep.dir).absolute(), "sweep", [_SWEEP_FILE]) as output:

        def save() -> None:
            with output.replacing() as staged:
                write_text(staged / _SWEEP_FILE, text)

        if not any(output.path.glob(f"*/{RECORDS_FILE}")):
            save()  # An interrupted sweep shows how to resume it.
        yield
        save()


def launch(
    context: HydraContext,
    config: DictConfig,
    job_overrides: Sequence[Sequence[str]],
    first: int,
    workers: int | None,
) -> list[JobReturn]:
    jobs = _jobs(context, config, job_overrides, first)
    for logger in {repr(job.logger): job.logger for job in jobs}.values():
        if isinstance(logger, tracking.WandbSettings):
            tracking.check(logger)
    stacks = missing_stacks(jobs)
    done = len(jobs) - sum(map(len, stacks))
    resumed = f"{done} already done, the rest in " if done else ""
    print(f"{len(jobs)} jobs: {resumed}{len(stacks)} fit(s).", flush=True)
    if "via" not in config.hydra.launcher:
        run_sweep(stacks, workers)
    elif stacks:
        _submit(context, config, stacks, job_overrides[0])
    returns = []
    for job, overrides in zip(jobs, job_overrides, strict=True):
        [record] = read_records(job.folder)
        result = JobReturn(list(overrides), working_dir=str(job.folder), status=JobStatus.COMPLETED)
        result.return_value = record.metrics.get("val/log_loss", math.inf)
        returns.append(result)
    return returns


def _jobs(
    context: HydraContext, config: DictConfig, job_overrides: Sequence[Sequence[str]], first: int
) -> list[Job]:
    """Composing costs more than training a small job, so stackable values are patched in."""
    parser, root = OverridesParser.create(), Path(config.hydra.sweep.dir).absolute()
    # A custom subdir may be built from the overrides, which only composing works out.
    numbered = OmegaConf.to_container(config.hydra.sweep)["subdir"] == "${hydra.job.num}"  # type: ignore[call-overload,index]

    @cache
    def value(override: str) -> Any:
        return parser.parse_override(override).value()

    @cache
    def composed(overrides: tuple[str, ...]) -> DictConfig:
        return context.config_loader.load_sweep_config(config, list(overrides))

    jobs = []
    for number, overrides in enumerate(job_overrides, first):
        patched = [o for o in overrides if numbered and o.partition("=")[0] in TRIAL_KEYS]
        own = composed(tuple(o for o in overrides if o not in patched))
        for override in patched:
            own[override.partition("=")[0]] = value(override)
        own.hydra.job.num, own.hydra.job.id = number, str(number)
        folder = root / str(own.hydra.sweep.subdir)
        job = schemas.job_of(own, own.hydra.runtime.choices, folder, root.name)
        if subdir := configs.subdir(config.hydra):
            files = {
                f"{subdir}/config.yaml": job.config,
                f"{subdir}/overrides.yaml": list(overrides),
            }
            job = replace(job, files=files)
        jobs.append(job)
    return jobs


def _submit(
    context: HydraContext, config: DictConfig, stacks: list[list[Job]], overrides: Sequence[str]
) -> None:
    """Hands each stack, as one job, to another Hydra launcher."""
    outer = copy.deepcopy(config)
    with read_write(outer), open_dict(outer):
        outer.hydra.launcher = OmegaConf.to_container(config.hydra.launcher.via, resolve=True)
    launcher = Plugins.instance().instantiate_launcher(
        hydra_context=context, task_function=partial(_run_numbered, stacks), config=outer
    )
    hidden = [*overrides, "hydra.sweep.subdir='.stacks/${hydra.job.num}'"]
    for result in launcher.launch([hidden] * len(stacks), 0):
        result.return_value  # noqa: B018 - reading it raises the job's error, if it had one.


def _run_numbered(stacks: list[list[Job]], config: DictConfig) -> None:
    run_stack(stacks[HydraConfig.get().job.num])


def summarise(config: DictConfig) -> None:
    """Prints the sweep's closing table, and fails if any job did."""
    folder = Path(config.hydra.sweep.dir)
    records = read_records(folder)
    print(f"\n{summarise_sweep(records)}\nWritten to {folder.absolute()}")
    if failed := sum(record.error is not None for record in records):
        raise DefcvrError(
            f"{failed} of {len(records)} jobs failed; the others' results are complete."
        )
