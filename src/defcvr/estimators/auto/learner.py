"""The contract of what turns the pilot's fit into `auto`'s model."""

from typing import Protocol, TypeVar

from defcvr.config.trial import Trial
from defcvr.data.dataset import Dataset
from defcvr.estimators.additive.pilot import Pilot
from defcvr.estimators.base import Fit

Candidate = TypeVar("Candidate")
CLOSE = 2.0
"""A held-out log likelihood this near the best is as good."""


class Learner(Protocol[Candidate]):
    """The fits of one trial."""

    @property
    def trial(self) -> Trial: ...

    @property
    def is_free(self) -> bool:
        """Whether the model is `auto`'s to reshape. What the user chose is what is stored."""

    def run(self, data: Dataset, pilot: Pilot) -> dict[Candidate, Fit]:
        """The candidates' fits, the simplest first."""

    def choose(self, losses: dict[Candidate, float], data: Dataset) -> list[Candidate]:
        """Those of the last fit, by their held-out negative log likelihoods in nats."""

    def final(self, data: Dataset, pilot: Pilot, chosen: list[Candidate]) -> Fit:
        """The last fit. Its one note says what it holds beside the biases."""
