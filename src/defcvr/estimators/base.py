"""The contract of an estimator: what it is given, and what it gives back."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from defcvr.config.recipe import Recipe
from defcvr.config.trainer import TrainerConfig
from defcvr.config.trial import Trial
from defcvr.data.dataset import Dataset
from defcvr.errors import DefcvrError
from defcvr.serving.predictor import Predictor

if TYPE_CHECKING:  # The parts are torch modules, and an estimator that builds none needs no torch.
    from defcvr.delays import Delay
    from defcvr.stacking import Setup

UNCORRECTED = {"_target_": "defcvr.selection.Selection"}
"""The config of `selection=none`."""


@dataclass(frozen=True)
class FitContext:
    """What the trials of one fit share.

    Attributes:
        seed: Draws the batches.
        checkpoints: A folder of this data's own, from which an interrupted fit continues.
        loggers: Lightning loggers: one for each trial, one for the best of all, or none.
        choices: Those of a `Fit` to the same data under another delay correction. They may be kept.
    """

    trainer: TrainerConfig = field(default_factory=TrainerConfig)
    seed: int = 0
    checkpoints: Path | None = None
    loggers: Sequence[Any] = ()
    choices: Any = None


@dataclass(frozen=True)
class Fit:
    """One trial's outcome.

    Attributes:
        trial: Its settings, with the defaults filled in.
        outcome: The model, or why there is none.
        facts: Its validation score and what its parts reported, for `metrics.json`.
        curves: Its losses and learning rate, by epoch.
        notes: Sentences for the user on what the method decided.
        choices: What it decided, in a form that only its estimator reads.
    """

    trial: Trial
    outcome: Predictor | str
    facts: dict[str, float] = field(default_factory=dict)
    curves: list[dict[str, float]] = field(default_factory=list)
    notes: tuple[str, ...] = ()
    choices: Any = None

    @property
    def failed(self) -> bool:
        return isinstance(self.outcome, str)

    @property
    def model(self) -> Predictor:
        if isinstance(self.outcome, str):
            raise DefcvrError(self.outcome)
        return self.outcome

    @property
    def score(self) -> float:
        """The validation log loss."""
        return self.facts.get("val/log_loss", float("inf"))

    def log_to(self, logger: Any) -> None:
        """Hands the curves to a Lightning logger, for a fit that ran without a trainer."""
        for row in self.curves:
            logger.log_metrics(row, int(row["epoch"]))
        logger.finalize("success")


class Estimator(ABC):
    """Fits predictors. A subclass takes the recipe, then its settings (`method.*`) by keyword."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe

    @abstractmethod
    def fit(self, data: Dataset, trials: Sequence[Trial], context: FitContext) -> list[Fit]:
        """One result per trial, in order. It must not read `data.test`.

        Raises:
            NotApplicableError: If the data lacks something that the method needs.
        """

    @classmethod
    def is_thread_safe(cls, recipe: Recipe, trial: Trial, trainer: TrainerConfig) -> bool:
        """Whether such fits to a log may run side by side in threads, as Lightning's may not."""
        return False


def untrained_setup(recipe: Recipe, data: Dataset) -> "Setup":
    """For parts that are only asked what to train on."""
    from defcvr.backbones import as_backbone
    from defcvr.stacking import Setup

    return Setup(
        data.encoder, data.curve, [Trial()], as_backbone(recipe.backbone), shapes_only=True
    )


def untrained_delay(recipe: Recipe, data: Dataset) -> "Delay":
    """The recipe's delay correction, which says what rows and labels to learn from."""
    from defcvr.delays import Delay

    return recipe.delay.build(Delay, untrained_setup(recipe, data))


def unused_columns(recipe: Recipe, takes_given: bool, data: Dataset) -> tuple[str, ...]:
    """Sentences on the columns of a log that the user named, and that this method does not use.

    Args:
        takes_given: That of its selection correction.
    """
    if data.unbiased_validation or data.train.propensity is None or takes_given:
        return ()
    return (
        f"dataset.propensity is not used in training: {recipe.name} with these parts does "
        "not weight by it. Use selection=ips, or method=auto.",
    )
