from collections.abc import Sequence
from typing import Any

from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.utils import JobReturn
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig


class FusedLauncher(Launcher):
    """Trains jobs that differ only in stackable values as one fit.

    Args:
        workers: Local processes; by default one per core, as memory allows.
        via: If the config has it, another launcher's config; the stacks become its jobs.
    """

    def __init__(self, workers: int | None = None, via: Any = None) -> None:
        self.workers = workers

    def setup(
        self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig
    ) -> None:
        self.context, self.config = hydra_context, config

    def launch(
        self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int
    ) -> Sequence[JobReturn]:
        from defcvr.cli.multirun import launch

        return launch(self.context, self.config, job_overrides, initial_job_idx, self.workers)


class FusedSweeper(BasicSweeper):
    """Hydra's own sweeper, less its composing of every job twice, plus a closing table."""

    def validate_batch_is_legal(self, batch: Sequence[Sequence[str]]) -> None:
        if not isinstance(self.launcher, FusedLauncher):  # That one checks all before it trains.
            super().validate_batch_is_legal(batch)

    def sweep(self, arguments: list[str]) -> Any:
        """The stock one would begin by overwriting the folder's `multirun.yaml`."""
        from defcvr.cli.multirun import refuse_endless, summarise, sweep_folder

        assert self.config is not None
        assert self.launcher is not None
        assert self.hydra_context is not None
        arguments = [*self._parse_config(), *arguments]
        refuse_endless(arguments, self.hydra_context)
        parser = OverridesParser.create(self.hydra_context.config_loader)
        batches = self.split_arguments(parser.parse_overrides(arguments), self.max_batch_size)
        returns: list[Sequence[JobReturn]] = []
        with sweep_folder(self.config):
            for batch in batches:
                self.validate_batch_is_legal(batch)
                returns.append(self.launcher.launch(batch, sum(map(len, returns))))
                for result in returns[-1]:
                    result.return_value  # noqa: B018 - reading it raises the job's error, if any.
        summarise(self.config)
        return returns
