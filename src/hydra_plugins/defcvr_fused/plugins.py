from collections.abc import Sequence
from typing import Any

from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn
from hydra.plugins.launcher import Launcher
from hydra.plugins.sweeper import Sweeper
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig


class _Fused:
    def __init__(self, **settings: Any) -> None:
        """`Multirun` reads the settings from the config."""

    def setup(
        self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig
    ) -> None:
        from defcvr.cli.multirun import Multirun

        self.multirun = Multirun(hydra_context, task_function, config)


class FusedLauncher(_Fused, Launcher):
    """Trains jobs that differ only in the settings of a trial as one fit."""

    def launch(
        self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int
    ) -> Sequence[JobReturn]:
        return self.multirun.launch(job_overrides, initial_job_idx)


class FusedSweeper(_Fused, Sweeper):
    """Sweeps as Hydra's own does, but keeps another sweep's folder, and ends with a table."""

    def sweep(self, arguments: list[str]) -> Sequence[JobReturn]:
        run = self.multirun
        self.hydra_context, self.config = run.context, run.config
        params = run.config.hydra.sweeper.params or {}
        lines = run.expand([*(f"{key}={values}" for key, values in params.items()), *arguments])
        launcher = Plugins.instance().instantiate_launcher(run.context, run.task, run.config)
        if not isinstance(launcher, FusedLauncher):  # That one composes all before it trains.
            self.validate_batch_is_legal(lines)
        return run.sweep(launcher, lines)
