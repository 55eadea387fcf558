"""What `auto` decides before its last fit. On a log, the judge is a replay's later clicks."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from defcvr.data.dataset import Dataset
from defcvr.data.table import Floats
from defcvr.data.weights import sampling_noise, worth
from defcvr.errors import NotApplicableError
from defcvr.estimators.additive.pilot import Pilot
from defcvr.estimators.auto.blend import Blend
from defcvr.estimators.auto.boosting import Boosting
from defcvr.estimators.auto.evidence import Evidence, recency
from defcvr.estimators.auto.ids import lasting_share, with_ids_scaled
from defcvr.estimators.auto.later import Later
from defcvr.estimators.auto.learner import Learner
from defcvr.estimators.base import Fit
from defcvr.estimators.likelihood import Rows
from defcvr.estimators.replay import replayed
from defcvr.serving.trees import Trees
from defcvr.system.threads import meanwhile

_HALF_LIVES = (1 / 3, 1 / 10)
"""As shares of the log's span. They are tried in turn, for as long as each beats the last."""
_CLEARLY = 3.0
"""The evidence, 20 to 1, that it takes to discount old clicks."""
_SAMPLE_GAIN = 1e-3
"""The share of the loss that trees must save on a sample. Less is only the averaging of two noisy
fits, and on synthetic logs turned into a loss once the other had all rows."""


@dataclass(frozen=True)
class Choices:
    """The decisions.

    Attributes:
        searched: The best fit that has not seen the validation rows, and its loss on them.
        candidates: The learner's, for the last fit.
        pairs: Whether pairs of fields may have biases.
        id_share: Of the effects of ids, how much holds on later clicks.
        boosting, rounds: Of the trees, if they have a share in the `blend`.
        form: Once the last fit is made: whether it has pairs, and how many members before trees.
    """

    searched: Fit
    candidates: list[Any] = field(default_factory=list)
    pairs: bool = True
    blend: Blend = field(default_factory=Blend)
    id_share: float = 1.0
    boosting: Boosting | None = None
    rounds: int = 0
    form: tuple[bool, int] | None = None
    pending: "Callable[[], Choices] | None" = None

    def complete(self) -> "Choices":
        """The `candidates` and `pairs` are known while the trees still grow. This waits."""
        return self.pending() if self.pending else self


def choose(learner: Learner[Any], evidence: Evidence, data: Dataset, sample: Dataset) -> Choices:
    """For a last fit to `data`, by fits to a `sample` of it. They may not be `complete` yet."""
    if not data.unbiased_validation and (replay := replayed(sample)):
        with suppress(NotApplicableError):  # Such as no mature row yet, on the earlier day.
            return _by_later_clicks(learner, evidence, data, replay, sample is not data)
    fits = learner.run(sample, evidence.pilot(sample).with_pairs())
    best = min(fits.values(), key=lambda one: one.score)
    held_out = replace(data.validation, propensity=None)
    clicks = worth(held_out).sum() / sampling_noise(held_out)
    return Choices(best, learner.choose({c: one.score * clicks for c, one in fits.items()}, data))


def _by_later_clicks(
    learner: Learner[Any], evidence: Evidence, data: Dataset, replay: Dataset, is_sample: bool
) -> Choices:
    plain, later = evidence.pilot(replay), evidence.later(replay)
    pilot, plain_losses = plain.with_pairs(), _losses(later, plain)
    pairs = not pilot.pairs or later.evidence(plain_losses - _losses(later, pilot)) > 0
    pilot = pilot if pairs else plain

    def grow() -> tuple[Boosting, Trees]:
        boosting = Boosting.of(pilot, learner.trial.seed, _half_life(plain, plain_losses, later))
        return boosting, boosting.trees(pilot, pilot.rows, later)

    suits_trees = learner.is_free and evidence.suits_trees and learner.trial.weight_decay is None
    grown = meanwhile(grow) if suits_trees else None
    fits = learner.run(replay, pilot)
    if not (models := {c: one.model for c, one in fits.items() if not one.failed}):
        return Choices(next(iter(fits.values())))
    losses = {
        candidate: replace(evidence, paces=model.delay)
        .later(replay)
        .losses(model.logit(later.codes))
        for candidate, model in models.items()
    }
    simplest = next(iter(losses.values()))
    nats = {c: later.evidence(each - simplest) for c, each in losses.items()}
    candidates = learner.choose(dict.fromkeys(fits, np.inf) | nats, data)
    searched = fits.get(candidates[0]) or fits[min(nats, key=nats.__getitem__)]

    choices = Choices(searched, candidates, pairs)

    def complete() -> Choices:
        model, found = searched.model, choices
        if grown:
            boosting, trees = grown()
            id_share = lasting_share(model, later)
            model = with_ids_scaled(model, id_share)
            blend = Blend.judged(model, trees, later, _SAMPLE_GAIN if is_sample else -np.inf)
            model, found = (
                blend.of(model, trees, replay),
                replace(found, blend=blend, id_share=id_share),
            )
            if blend.share:
                found = replace(found, boosting=boosting, rounds=len(trees.trees))
        validation = Rows.held_out(data.validation, data)
        score = {"val/log_loss": validation.loss(data.validation.apply(model.logit))}
        return replace(
            found, searched=replace(searched, outcome=model, facts=searched.facts | score)
        )

    return replace(choices, pending=complete)


def _losses(later: Later, pilot: Pilot) -> Floats:
    return later.losses(pilot.estimate.logit(later.codes))


def _half_life(pilot: Pilot, least: Floats, later: Later) -> float | None:
    """`least` are the pilot's own losses."""
    best, table = None, pilot.rows.table
    for share in _HALF_LIVES:
        half_life = share * float(table.elapsed.max())
        tried = _losses(later, pilot.with_weights(recency(table, half_life)))
        if later.evidence(least - tried) < _CLEARLY:
            break
        best, least = half_life, tried
    return best
