"""What training gives back."""

from dataclasses import dataclass, field

from defcvr.errors import DefcvrError
from defcvr.model import Model
from defcvr.trial import Trial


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
    outcome: Model | str
    facts: dict[str, float] = field(default_factory=dict)
    curves: list[dict[str, float]] = field(default_factory=list)
    notes: tuple[str, ...] = ()

    @property
    def failed(self) -> bool:
        return isinstance(self.outcome, str)

    @property
    def model(self) -> Model:
        if isinstance(self.outcome, str):
            raise DefcvrError(self.outcome)
        return self.outcome

    @property
    def score(self) -> float:
        """The validation log loss."""
        return self.facts.get("val/log_loss", float("inf"))
