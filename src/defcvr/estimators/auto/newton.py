"""`auto`'s learner on a log: the pilot's own Newton steps, carried to the end, without torch."""

from dataclasses import dataclass

from defcvr.config.trial import Trial
from defcvr.data.dataset import Dataset
from defcvr.estimators.additive.pilot import Pilot
from defcvr.estimators.auto.evidence import Evidence
from defcvr.estimators.auto.learner import CLOSE
from defcvr.estimators.base import Fit
from defcvr.serving.predictor import Predictor


@dataclass(frozen=True)
class Newton:
    """A `Learner` whose two candidates say whether there are embeddings."""

    trial: Trial
    evidence: Evidence
    is_free = True

    def run(self, data: Dataset, pilot: Pilot) -> dict[bool, Fit]:
        validation, fits = self.evidence.held_out(data), {}
        for each in dict.fromkeys([pilot, pilot.with_embeddings()]):
            model = self._model(data, each)
            score = validation.loss(validation.table.apply(model.logit))
            fits[each is not pilot] = Fit(self.trial, model, {"val/log_loss": score})
        return fits

    def choose(self, losses: dict[bool, float], data: Dataset) -> list[bool]:
        return [True in losses and losses[True] < losses[False] - CLOSE]

    def final(self, data: Dataset, pilot: Pilot, chosen: list[bool]) -> Fit:
        pilot = pilot.with_embeddings() if chosen[0] else pilot
        note = "embeddings too" if pilot.embeddings else "no embeddings"
        return Fit(self.trial, self._model(data, pilot), notes=(note,))

    def _model(self, data: Dataset, pilot: Pilot) -> Predictor:
        biases = pilot.mode(self.evidence.rows(data) if pilot.stride > 1 else pilot.rows)
        members = (biases, pilot.embeddings) if pilot.embeddings else (biases,)
        return Predictor(data.encoder, data.curve, members, self.evidence.paces)
