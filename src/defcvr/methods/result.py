"""What training gives back."""

from dataclasses import dataclass, field

from defcvr.config.trial import Trial
from defcvr.errors import DefcvrError
from defcvr.serving.predictor import Predictor


@dataclass(frozen=True)
class Fit:
    """One trial's outcome.

    Attributes:
        trial: Its settings, with the defaults filled in.
        outcome: The model, or why there is none.
        facts: Its validation score and what its parts reported, for `metrics.json`.
        curves: Its losses and learning rate, by epoch.
        notes: Sentences for the user on what the method decided.
    """

    trial: Trial
    outcome: Predictor | str
    facts: dict[str, float] = field(default_factory=dict)
    curves: list[dict[str, float]] = field(default_factory=list)
    notes: tuple[str, ...] = ()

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
