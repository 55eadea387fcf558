"""Running Lightning's `Trainer` quietly, and leaving the process as it was."""

import logging
import re
import signal
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.callbacks import (
    ModelCheckpoint,
    ProgressBar,
    StochasticWeightAveraging,
    WeightAveraging,
)
from pytorch_lightning.loggers import Logger
from pytorch_lightning.profilers import PassThroughProfiler
from pytorch_lightning.strategies import DDPStrategy
from pytorch_lightning.utilities.exceptions import MisconfigurationException

from defcvr.config.trainer import TrainerConfig
from defcvr.errors import DefcvrError
from defcvr.methods import cluster
from defcvr.methods.base import Method
from defcvr.methods.callbacks.resuming import AtomicCheckpointIO
from defcvr.methods.datamodule import CVRDataModule
from defcvr.stacking import floats_per_row
from defcvr.system.isolation import LIGHTNING_LOGGERS, logging_and_warnings_restored
from defcvr.system.threads import cores

_FLOATS_PER_THREAD = 400_000
"""In a step. With less to do, a further thread costs more than it saves."""


def run_trainer(
    method: Method,
    datamodule: CVRDataModule,
    config: TrainerConfig,
    callbacks: list[Callback],
    logger: Logger | None,
    resume_from: Path | None,
) -> None:
    """`Trainer.fit`, with the settings of the `trainer` group."""
    if config.accelerator == "gpu" and torch.cuda.device_count() < config.devices:
        raise DefcvrError(
            f"The trainer asks for {config.devices} GPU(s), and torch finds "
            f"{torch.cuda.device_count()}. Use trainer=cpu, or install a CUDA build of torch."
        )
    floats_per_step = len(datamodule.table) / datamodule.epochs_per_pass / datamodule.steps
    floats_per_step *= floats_per_row(method)
    gpus = range(config.devices if config.accelerator == "gpu" else 0)
    with _quiet(), arithmetic(floats_per_step), torch.random.fork_rng(gpus):
        for generator in (torch.default_generator, *torch.cuda.default_generators[: len(gpus)]):
            generator.manual_seed(method.stack.trials[0].seed)  # For dropout.
        try:
            with _CallersSignals() as signals, cluster.without_hpc_checkpoints():
                trainer = _trainer(config, [signals, *callbacks], logger)
                trainer.fit(method, datamodule=datamodule, ckpt_path=resume_from, weights_only=True)
        except (MisconfigurationException, RuntimeError) as error:
            if isinstance(error, RuntimeError) and not str(error).startswith("Early stopping"):
                raise
            raise DefcvrError(f"Lightning refuses these settings: {error}") from error


def _trainer(config: TrainerConfig, callbacks: list[Callback], logger: Logger | None) -> Trainer:
    if any(isinstance(each, WeightAveraging | StochasticWeightAveraging) for each in callbacks):
        raise DefcvrError(
            "A run averages and keeps its weights itself, and would not store this callback's "
            "average. Use it with a Trainer of your own."
        )
    if re.search("spawn|fork|notebook", str(config.lightning.get("strategy"))):
        raise DefcvrError("For several processes use trainer=ddp, or a Trainer of your own.")
    usual: dict[str, Any] = {
        "accelerator": config.accelerator,
        "devices": config.devices,
        "num_nodes": config.num_nodes,
        "max_epochs": config.max_epochs,
        "strategy": DDPStrategy(find_unused_parameters=True) if config.distributed else "auto",
        "plugins": [AtomicCheckpointIO(), *cluster.environments(config)],
        "profiler": _NoProfiler(),
        "default_root_dir": logger and logger.save_dir,
        "enable_checkpointing": any(isinstance(each, ModelCheckpoint) for each in callbacks),
        "enable_progress_bar": any(isinstance(each, ProgressBar) for each in callbacks),
        "enable_model_summary": False,
        "num_sanity_val_steps": 0,
        "use_distributed_sampler": False,
    }
    try:
        return Trainer(callbacks=callbacks, logger=logger or False, **usual | config.lightning)
    except (ValueError, TypeError) as error:
        raise MisconfigurationException(error) from error


class _NoProfiler(PassThroughProfiler):
    """The stock one builds a context around every hook of every callback: 8% of a small step."""

    _nothing = nullcontext()

    def profile(self, action_name: str) -> Any:
        return self._nothing


class _CallersSignals(Callback):
    """Leaves Ctrl-C and SIGTERM to the caller.

    Lightning would turn SIGTERM into exit status 0. On Ctrl-C it exits with status 1, and ignores
    any further one. It has no setting for either.
    """

    def __enter__(self) -> "_CallersSignals":
        self._handlers = {each: signal.getsignal(each) for each in (signal.SIGINT, signal.SIGTERM)}
        return self

    def on_train_start(self, *_: Any) -> None:
        for number, handler in self._handlers.items():
            if handler is not None and signal.getsignal(number) != handler:
                signal.signal(number, handler)

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        self.on_train_start()
        if isinstance(error, SystemExit) and isinstance(error.__context__, KeyboardInterrupt):
            raise error.__context__ from None


@contextmanager
def arithmetic(floats_per_step: float) -> Iterator[None]:
    """Keeps small steps on one thread, where they are faster, and rounds subnormal floats to 0.

    Weight decay drives unused weights towards 0, where subnormal arithmetic is many times slower.
    """
    threads, deterministic = torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()
    was_flushing = np.finfo(np.float32).smallest_normal / np.float32(2) == 0  # Torch cannot say.
    torch.set_num_threads(min(threads, cores(), max(int(floats_per_step // _FLOATS_PER_THREAD), 1)))
    torch.ones(2**16).neg_()  # Starts the threads, which would inherit the rounding and keep it.
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(bool(was_flushing))
        torch.set_num_threads(threads)
        if torch.are_deterministic_algorithms_enabled() != deterministic:  # The Trainer's doing.
            torch.use_deterministic_algorithms(deterministic)


@contextmanager
def _quiet() -> Iterator[None]:
    """Silences Lightning's banners and advice."""
    with logging_and_warnings_restored():
        for name in LIGHTNING_LOGGERS:
            logging.getLogger(name).setLevel(logging.ERROR)
        warnings.filterwarnings("ignore", module="pytorch_lightning|lightning_fabric")
        yield
