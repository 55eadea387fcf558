"""What the fused sweeper and launcher do: from Hydra's overrides to jobs, and on to workers."""

import copy
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import chain, islice, product
from pathlib import Path
from typing import Any, cast

from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobStatus
from hydra.experimental.callback import Callback
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig, OmegaConf, open_dict, read_write

from defcvr.cli.configs import CommandConfig, output_subdir
from defcvr.cli.filters import restore_columns
from defcvr.cli.process import skip_unused_imports
from defcvr.config.presets import TRIAL_KEYS
from defcvr.data.io.urls import check_urls
from defcvr.errors import DefcvrError
from defcvr.experiments.jobs import Job
from defcvr.experiments.sweep import missing_fits, sweep_folder
from defcvr.experiments.workers import run_fit, run_fits
from defcvr.reports import tracking
from defcvr.reports.records import read_records
from defcvr.reports.summary import summarise_sweep
from defcvr.terminal import say

_MOST_JOBS = 100_000
_NUMBER = "${hydra.job.num}"


@dataclass(frozen=True)
class Multirun:
    """A sweep, as Hydra hands it to a plugin."""

    context: HydraContext
    task: TaskFunction
    config: DictConfig

    @property
    def folder(self) -> Path:
        return Path(self.config.hydra.sweep.dir).absolute()

    def sweep(self, launcher: Launcher, lines: list[list[str]]) -> list[JobReturn]:
        """Runs a job for each list of overrides, prints the closing table, and fails if any did."""
        size = self.config.hydra.sweeper.max_batch_size or len(lines)
        results: list[JobReturn] = []
        check_urls(self.config.get("dataset") or {})  # The sweep's config is saved first of all.
        restore_columns(self.config)
        with sweep_folder(self.folder, OmegaConf.to_yaml(self.config)):
            for first in range(0, len(lines), size):
                results += _raising(launcher.launch(lines[first : first + size], first))
        records = read_records(self.folder)
        say("", *summarise_sweep(records).splitlines(), f"Written to {self.folder}")
        if failed := sum(record.error is not None for record in records):
            raise DefcvrError(
                f"{failed} of {len(records)} jobs failed; the others' results are complete."
            )
        return results

    def expand(self, arguments: list[str]) -> list[list[str]]:
        """Each job's overrides: every combination of the swept values, in Hydra's order."""
        axes: dict[str, list[str]] = {}
        parser = OverridesParser.create(self.context.config_loader)
        for override in parser.parse_overrides(arguments):
            if override.is_discrete_sweep():
                values = [*islice(override.sweep_string_iterator(), _MOST_JOBS + 1)]
            elif override.is_sweep_override():
                raise DefcvrError(f"{override.input_line} needs a sweeper that draws values.")
            else:
                values = [override.get_value_element_as_str()]
            key = override.get_key_element()
            axes.pop(f"++{key}", None)  # See `arguments._as_sweep`.
            axes[key] = [f"{key}={value}" for value in values]
        if math.prod(map(len, axes.values())) > _MOST_JOBS:
            raise DefcvrError(
                f"A sweep may have {_MOST_JOBS:,} jobs. Split this one, or use fewer values."
            )
        return [list(line) for line in product(*axes.values())]

    def launch(self, lines: Sequence[Sequence[str]], first: int) -> list[JobReturn]:
        """Trains the jobs that are not finished. Hydra's callbacks hear of those only."""
        prepared = list(self._jobs(lines, first))
        jobs = [job for job, _ in prepared]
        for logger in {repr(job.logger): job.logger for job in jobs}.values():
            if isinstance(logger, tracking.WandbSettings):
                tracking.check(logger)
        fits = missing_fits(jobs)
        done = len(jobs) - sum(map(len, fits))
        resumed = f"{done} already done, the rest in " if done else ""
        say(f"{len(jobs)} jobs: {resumed}{len(fits)} fit(s).")

        # The config of each job that has a listener.
        configs = {job.folder: config for job, config in prepared if config.hydra.callbacks}
        for job in chain.from_iterable(fits):
            if config := configs.get(job.folder):
                job.folder.mkdir(parents=True, exist_ok=True)
                self.context.callbacks.on_job_start(config=config, task_function=self.task)
        distinct = {id(config): config for _, config in prepared}.values()
        is_built_in = all(CommandConfig(config).is_built_in for config in distinct)
        for job in chain.from_iterable(self._train(fits, lines[0], is_built_in)):
            if config := configs.get(job.folder):
                result = _result(job, config.hydra.overrides.task)
                result.cfg = OmegaConf.masked_copy(config, list(job.config))
                result.hydra_cfg = OmegaConf.masked_copy(config, "hydra")
                self.context.callbacks.on_job_end(config=config, job_return=result)
        return [_result(job, line) for job, line in zip(jobs, lines, strict=True)]

    def _jobs(self, lines: Sequence[Sequence[str]], first: int) -> Iterator[tuple[Job, DictConfig]]:
        """Composing costs more than training a small job, so a trial's settings are patched in.

        Jobs then share a config. Callbacks and a custom subdir need each job's own.
        """
        hydra, root, parser = self.config.hydra, self.folder, OverridesParser.create()
        is_numbered = cast(dict, OmegaConf.to_container(hydra.sweep))["subdir"] == _NUMBER
        patchable = TRIAL_KEYS if is_numbered and not hydra.callbacks else ()
        subdir = output_subdir(hydra)

        @cache
        def parsed(override: str) -> Any:
            return parser.parse_override(override).value()

        @cache
        def composed(*overrides: str) -> DictConfig:
            return self.context.config_loader.load_sweep_config(self.config, list(overrides))

        for number, line in enumerate(lines, first):
            patches = [override for override in line if override.partition("=")[0] in patchable]
            config = composed(*(override for override in line if override not in patches))
            for override in patches:
                config[override.partition("=")[0]] = parsed(override)
            config.hydra.job.num, config.hydra.job.id = number, str(number)
            folder = root / str(config.hydra.sweep.subdir)
            config.hydra.runtime.output_dir = str(folder)
            # What `${hydra:...}` refers to. `set_config` would freeze the config, and copy it.
            HydraConfig.instance().cfg = config  # type: ignore[assignment]
            job = CommandConfig(config).job(folder, root.name)
            files = {f"{subdir}/config.yaml": job.config, f"{subdir}/overrides.yaml": list(line)}
            yield replace(job, files=files if subdir else {}), config

    def _train(
        self, fits: list[list[Job]], line: Sequence[str], is_built_in: bool
    ) -> Iterator[list[Job]]:
        """Yields each fit once it has finished: on this machine, or as a job of `via`."""
        settings = self.config.hydra.launcher
        if "via" not in settings:
            prepare = skip_unused_imports if is_built_in else None
            yield from (fit for fit, _ in run_fits("Sweep", fits, settings.workers, prepare))
        elif fits:
            outer = copy.deepcopy(self.config)
            with read_write(outer.hydra), open_dict(outer):
                outer.hydra.launcher = _with_gpu(settings.via, fits)
            quiet = replace(self.context, callbacks=Callback())  # type: ignore[arg-type]
            launcher = Plugins.instance().instantiate_launcher(
                quiet, partial(_run_numbered, fits), outer
            )
            hidden = [*line, f"hydra.sweep.subdir='.stacks/{_NUMBER}'"]
            _raising(launcher.launch([hidden] * len(fits), 0))
            yield from fits


def _with_gpu(via: DictConfig, fits: list[list[Job]]) -> dict[str, Any]:
    """Submitit's settings. They ask for a GPU if a fit needs one, unless they name some already."""
    settings = cast(dict[str, Any], OmegaConf.to_container(via, resolve=True))
    given = settings | settings.get("additional_parameters", {})
    is_named = any(value and key.startswith(("gpus", "gres")) for key, value in given.items())
    is_needed = any(fit[0].experiment.training.accelerator == "gpu" for fit in fits)
    if is_needed and not is_named and "gpus_per_node" in settings:
        settings["gpus_per_node"] = 1
    return settings


def _run_numbered(fits: list[list[Job]], config: DictConfig) -> None:
    run_fit(fits[HydraConfig.get().job.num])


def _result(job: Job, line: Sequence[str]) -> JobReturn:
    """Its value is the validation log loss, for sweepers that optimise it."""
    [record] = read_records(job.folder)
    result = JobReturn(list(line), working_dir=str(job.folder), status=JobStatus.COMPLETED)
    result.return_value = record.metrics.get("val/log_loss", math.inf)
    return result


def _raising(results: Sequence[JobReturn]) -> Sequence[JobReturn]:
    for result in results:
        result.return_value  # noqa: B018 - reading it raises the job's error, if it had one.
    return results
