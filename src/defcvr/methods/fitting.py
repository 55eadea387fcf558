"""Training a stack of trials."""

import logging
import signal
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from pytorch_lightning import Trainer
from pytorch_lightning.plugins.environments import LightningEnvironment
from pytorch_lightning.strategies import DDPStrategy

from defcvr.backbones import Backbone
from defcvr.config.recipe import Recipe
from defcvr.config.trainer import TrainerConfig
from defcvr.config.trial import Trial
from defcvr.data.dataset import Dataset
from defcvr.data.weights import click_counts
from defcvr.delays import Censored
from defcvr.errors import DefcvrError
from defcvr.methods.base import Method
from defcvr.methods.datamodule import CVRDataModule
from defcvr.methods.monitor import Monitor
from defcvr.methods.result import Fit
from defcvr.serving.predictor import Network, Predictor
from defcvr.stacking import Setup, floats_per_row
from defcvr.system.files import fingerprint
from defcvr.system.memory import available_memory, require_memory
from defcvr.system.progress import progress

_FLOATS_PER_THREAD = 400_000
_STACK_BYTES = 1.5e9
"""A larger stack is no faster per trial, and several may be training side by side."""


def fit(
    recipe: Recipe,
    data: Dataset,
    trials: Sequence[Trial],
    training: TrainerConfig | None = None,
    seed: int = 0,
    checkpoints: Path | None = None,
) -> list[Fit]:
    """Trains every trial, each to its own stop, and returns their results in order.

    Args:
        seed: Draws the batches, which the trials share.
        checkpoints: A folder of this data's own, from which an interrupted fit continues.
    """
    started = time.perf_counter()
    run = partial(_run, seed=seed, checkpoints=checkpoints)
    fits = recipe.schedule.resolve(Method).plan(
        recipe, data, trials, training or TrainerConfig(), run
    )
    seconds = (time.perf_counter() - started) / len(fits)
    return [replace(one, facts=one.facts | {"time/fit_s": seconds}) for one in fits]


def build(
    recipe: Recipe,
    data: Dataset,
    trials: Sequence[Trial],
    training: TrainerConfig,
    hollow: bool = False,
) -> Method:
    """The untrained module."""
    kind, rows = recipe.backbone.resolve(Backbone), len(data.train)
    counts = click_counts(data.train.weight)
    clicks = rows if counts is None else float(counts.sum())
    stack = Setup(
        data.encoder if kind.side_features else data.encoder.without_attributes(),
        data.curve,
        [kind.complete(trial, rows, data.encoder.sizes, clicks) for trial in trials],
        recipe.backbone,
        # DDP averages dense gradients only.
        None if training.distributed else training.batch_size_for(rows),
        hollow,
    )
    return recipe.schedule.build(Method, stack, recipe)


def _run(
    recipe: Recipe,
    data: Dataset,
    trials: Sequence[Trial],
    training: TrainerConfig,
    *,
    seed: int,
    checkpoints: Path | None,
) -> list[Fit]:
    """Splits the trials into stacks that fit in memory."""
    each = _bytes_per_trial(recipe, data, training)
    require_memory(
        each + 40 * len(data.train),
        f"Training {recipe.name} with these settings",
        "Lower backbone.dim, dataset.hash_bits or trainer.batch_size, or raise dataset.min_count.",
    )
    room = _STACK_BYTES if training.distributed else min(_STACK_BYTES, available_memory() / 2)
    size, fits = max(int(room // each), 1), []
    for start in range(0, len(trials), size):
        stack = trials[start : start + size]
        name = fingerprint(recipe, stack, training, seed, len(data.train))
        checkpoint = checkpoints and checkpoints / f"{name}.ckpt"
        fits += _train(
            build(recipe, data, stack, training), recipe, data, training, seed, checkpoint
        )
    return fits


def _bytes_per_trial(recipe: Recipe, data: Dataset, training: TrainerConfig) -> float:
    method = build(recipe, data, [Trial()], training, hollow=True)
    weights = sum(parameter.numel() for parameter in method.parameters())
    rows = min(training.batch_size_for(len(data.train)), len(data.train))
    # Weights, their gradient and its copy, Adam's two moments, and the mean, best and result.
    return 4 * (8 * weights + rows * (5 * floats_per_row(method) + 40))


def _train(
    method: Method,
    recipe: Recipe,
    data: Dataset,
    training: TrainerConfig,
    seed: int,
    checkpoint: Path | None,
) -> list[Fit]:
    module = CVRDataModule(data, method.prepare(data), training, seed, method.samples_unobserved)
    delay = recipe.delay if isinstance(method.delay, Censored) else None
    served = {
        name: values
        for name, values in Network(method.backbone, method.delay).named_parameters()
        if delay or name.startswith("backbone.")
    }
    work = len(module.table) / module.parts / module.steps * floats_per_row(method)
    with _quiet(), _arithmetic(work), progress(f"Training {recipe.name}", module.steps) as advance:
        monitor = Monitor(method, dict(served), module, training, checkpoint, advance)
        _fit(_trainer(training, monitor), method, module)
    facts = method.delay.facts | method.selection.facts
    fits, notes = [], _ignored(recipe, data, method)
    for number, (trial, state) in enumerate(zip(method.stack.trials, monitor.trials, strict=True)):
        if state.error:
            fits.append(Fit(trial, state.error, curves=state.curves))
            continue
        weights = {name: best[..., [number]].numpy() for name, best in monitor.best.items()}
        model = Predictor(method.stack.encoder, data.curve, recipe.backbone, delay, weights)
        own: dict[str, float] = {
            "train/epochs": len(state.curves),
            "train/best_epoch": state.best_epoch,
        }
        own["val/log_loss"] = state.score
        fits.append(Fit(trial, model, facts | own, state.curves, notes))
    return fits


def _ignored(recipe: Recipe, data: Dataset, method: Method) -> tuple[str, ...]:
    """Sentences on the columns of a log that the user named, and that this method does not use."""
    if data.unbiased_validation or data.train.propensity is None or method.selection.takes_given:
        return ()
    return (
        f"dataset.propensity is not used in training: {recipe.name} with these parts does not "
        "weight by it. Use selection=ips, or method=auto.",
    )


def _fit(trainer: Trainer, method: Method, module: CVRDataModule) -> None:
    """`Trainer.fit`, with Ctrl-C and SIGTERM left to the caller.

    Lightning would turn SIGTERM into exit status 0. On Ctrl-C it exits with status 1, and ignores
    any further one. It has no setting for either.
    """
    trainer._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]
    on_interrupt = signal.getsignal(signal.SIGINT)
    try:
        trainer.fit(method, datamodule=module)
    except SystemExit as stop:
        if isinstance(stop.__context__, KeyboardInterrupt):
            raise stop.__context__ from None
        raise
    finally:
        if on_interrupt is not None and signal.getsignal(signal.SIGINT) != on_interrupt:
            signal.signal(signal.SIGINT, on_interrupt)


def _trainer(training: TrainerConfig, monitor: Monitor) -> Trainer:
    if training.accelerator == "gpu" and torch.cuda.device_count() < training.devices:
        raise DefcvrError(
            f"The trainer asks for {training.devices} GPU(s), and torch finds "
            f"{torch.cuda.device_count()}. Use trainer=cpu, or install a CUDA build of torch."
        )
    return Trainer(
        accelerator=training.accelerator,
        devices=training.devices,
        num_nodes=training.num_nodes,
        strategy=DDPStrategy(find_unused_parameters=True) if training.distributed else "auto",
        # A lone process must not take a surrounding cluster job's tasks for its peers.
        plugins=None if training.distributed else LightningEnvironment(),
        max_epochs=-1,
        callbacks=monitor,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        use_distributed_sampler=False,
    )


@contextmanager
def _arithmetic(floats_per_step: float) -> Iterator[None]:
    """Keeps small steps on one thread, where they are faster, and rounds subnormal floats to 0.

    Weight decay drives unused weights towards 0, where subnormal arithmetic is many times slower.
    """
    threads = torch.get_num_threads()
    torch.set_num_threads(min(threads, max(int(floats_per_step // _FLOATS_PER_THREAD), 1)))
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)
        torch.set_num_threads(threads)


@contextmanager
def _quiet() -> Iterator[None]:
    """Silences Lightning's banners."""
    names = "pytorch_lightning", "lightning_fabric"
    levels = {logger: logger.level for logger in map(logging.getLogger, names)}
    for logger in levels:
        logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="pytorch_lightning|lightning_fabric")
            yield
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)
