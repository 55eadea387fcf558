"""The estimator that trains a `Method` under Lightning, with as many trials at once as it can."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from pytorch_lightning import Callback
from pytorch_lightning.loggers.logger import DummyLogger

from defcvr.config.recipe import Recipe
from defcvr.config.trainer import TrainerConfig, usual_batch_size
from defcvr.config.trial import Trial
from defcvr.data.dataset import Dataset
from defcvr.estimators.base import Estimator, Fit, FitContext, unused_columns
from defcvr.methods import CVRDataModule, Method, TriTraining
from defcvr.methods.callbacks.averaging import EpochAveraging
from defcvr.methods.callbacks.reporting import EpochProgress, TrialLoggers
from defcvr.methods.callbacks.resuming import ResumePoints
from defcvr.methods.callbacks.stopping import (
    BestWeights,
    HalveOnPlateau,
    TrialHistory,
    TrialStopping,
)
from defcvr.methods.trainer import run_trainer
from defcvr.stacking import floats_per_row
from defcvr.system.files import fingerprint
from defcvr.system.memory import available_memory, require_memory
from defcvr.system.progress import is_shown, progress

_STACK_BYTES = 1.5e9
"""A larger stack is no faster per trial, and several may be training side by side."""
_MIXING_ARGUMENTS = {"gradient_clip_val", "precision"}
"""Clipping takes one norm over all trials, and half precision skips the steps of all for one."""
_NEVER_VALIDATED = (
    "Training ended before any validation, so there are no weights to keep. Check the trainer's "
    "limit_val_batches and check_val_every_n_epoch."
)


class Neural(Estimator):
    """Trains every trial to its own stop, and keeps the weights of its best validation."""

    def fit(self, data: Dataset, trials: Sequence[Trial], context: FitContext) -> list[Fit]:
        kind = self.recipe.method.resolve(Method)
        return kind.plan(self.recipe, data, trials, context.trainer, partial(_fit_stacks, context))


def _fit_stacks(
    context: FitContext,
    recipe: Recipe,
    data: Dataset,
    trials: Sequence[Trial],
    config: TrainerConfig,
) -> list[Fit]:
    size, fits = _trials_per_stack(recipe, data, config), []
    for start in range(0, len(trials), size):
        stack = slice(start, start + size)
        one_each = len(context.loggers) == len(trials)
        loggers = context.loggers[stack] if one_each else context.loggers[:1]
        own = replace(context, trainer=config, loggers=loggers)
        fits += _fit_stack(recipe, data, trials[stack], own)
    return fits


def _trials_per_stack(recipe: Recipe, data: Dataset, config: TrainerConfig) -> int:
    """As many as fit in memory, unless something would treat the stack as one model."""
    method, rows = Method.for_data(recipe, data, [Trial()], shapes_only=True), len(data.train)
    weights = sum(parameter.numel() for parameter in method.parameters())
    batch = min(config.batch_size or usual_batch_size(rows), rows)
    # Weights, their gradient and its copy, Adam's two moments, and the mean, best and result.
    trial_bytes = 4 * (8 * weights + batch * (5 * floats_per_row(method) + 40))
    require_memory(
        trial_bytes + 40 * rows,
        f"Training {recipe.name} with these settings",
        "Lower backbone.dim, dataset.hash_bits or trainer.batch_size, or raise dataset.min_count.",
    )
    own_optimiser = type(method).configure_optimizers is not Method.configure_optimizers
    mixing = recipe.callbacks or recipe.scheduler or config.lightning.keys() & _MIXING_ARGUMENTS
    if mixing or own_optimiser or not method.stack.is_stackable(method):
        return 1
    room = _STACK_BYTES if config.distributed else min(_STACK_BYTES, available_memory() / 2)
    return max(int(room // trial_bytes), 1)


def _fit_stack(
    recipe: Recipe, data: Dataset, trials: Sequence[Trial], context: FitContext
) -> list[Fit]:
    # Some callbacks, such as `LearningRateMonitor`, refuse to run without a logger.
    config, loggers = (
        context.trainer,
        context.loggers or ([DummyLogger()] if recipe.callbacks else []),
    )
    method = Method.for_data(recipe, data, trials)
    datamodule = CVRDataModule(
        data, seed=context.seed, batch_size=config.batch_size, epoch_rows=config.epoch_rows
    )
    method.prepare_for(datamodule)
    has_readers = recipe.callbacks or recipe.scheduler or config.lightning
    method.logs_metrics = bool(has_readers) or len(loggers) == 1
    # A user's subclass may have hooks of its own, or read the Trainer's count of steps.
    if type(method) in (Method, TriTraining) and not (has_readers or loggers or config.distributed):
        method.take_whole_epochs(datamodule)

    stopping = TrialStopping(config, len(trials))
    best = BestWeights(stopping)
    callbacks: list[Callback] = [stopping, best]
    if config.stopping == "validation":
        callbacks.append(EpochAveraging())
        if recipe.scheduler is None:
            callbacks.append(HalveOnPlateau(stopping))
    if len(loggers) > 1:
        callbacks.append(TrialLoggers(stopping, loggers))
    callbacks += [spec.build_stock(Callback) for spec in recipe.callbacks]
    resume_from = None
    if context.checkpoints:
        batches = context.seed, len(data.train), datamodule.whole_epochs
        name = fingerprint(recipe, trials, config, *batches)
        points = ResumePoints(context.checkpoints / f"{name}.ckpt", config.checkpoint_seconds)
        callbacks.append(points)
        resume_from = points.latest()
    with progress(f"Training {recipe.name}", datamodule.steps) as advance:
        if is_shown():  # Even an idle callback adds 2% to a small step.
            callbacks.append(EpochProgress(stopping, advance))
        logger = loggers[0] if len(loggers) == 1 else None
        run_trainer(method, datamodule, config, callbacks, logger, resume_from)

    def result(number: int, history: TrialHistory) -> Fit:
        trial = method.stack.trials[number]
        if history.error or not history.curves:
            return Fit(trial, history.error or _NEVER_VALIDATED, curves=history.curves)
        facts = method.delay.facts | method.selection.facts
        facts["train/epochs"] = history.curves[-1]["epoch"] + 1
        facts |= {"train/best_epoch": history.best_epoch, "val/log_loss": history.score}
        predictor = method.predictor(best.weights, number)
        notes = unused_columns(recipe, method.selection.takes_given, data)
        return Fit(trial, predictor, facts, history.curves, notes)

    return [result(number, history) for number, history in enumerate(stopping.histories)]
