"""`auto`'s learner by gradient descent: a stacked search, and a last fit that averages."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from defcvr.backbones import FFM, FM, MF, Backbone, LogisticRegression, PlainBackbone
from defcvr.config.recipe import Recipe
from defcvr.config.spec import ComponentSpec
from defcvr.config.trainer import usual_batch_size
from defcvr.config.trial import Trial
from defcvr.data.dataset import Dataset
from defcvr.estimators.additive.pilot import Pilot
from defcvr.estimators.additive.prior import Prior
from defcvr.estimators.auto.learner import CLOSE
from defcvr.estimators.base import Fit, FitContext
from defcvr.estimators.neural import Neural
from defcvr.serving.conversion import in_numpy
from defcvr.serving.members import Member
from defcvr.serving.networks import BackboneNetwork, DelayNetwork

_LR, _STEPS = 0.04, 200
"""Annealed to 0 over this many steps, Adam ends close to the optimum from the pilot's start."""
_ADDITIVE = 1e3
"""A penalty on the factors so firm that the model is additive."""
_FACTOR_PRECISIONS: tuple[float, ...] = (_ADDITIVE, 1.0, 0.5, 0.25, 0.12, 0.06)
"""In units of the noise in a sum over all rows, which a factor must outweigh to leave 0."""
_DELAY_PRECISIONS = (50.0, 10.0, 400.0)
"""Of the fields' effects on the delay: the usual prior, a loose one and a firm one."""
_AVERAGED_ROWS, _MOST_AVERAGED = 400_000, 12
"""The last fit has as many copies as keep their rows within this: small data gains the most."""
_SEPARABLE: tuple[type, ...] = (LogisticRegression, FM, MF, FFM)
"""The backbones whose logit is their biases plus a rest that does not depend on those."""
_LOGREG = ComponentSpec("backbone", "defcvr.backbones.LogisticRegression")
_SHRUNK = "defcvr.estimators.auto.shrunk.Shrunk"


@dataclass(frozen=True)
class Candidate:
    """Prior precisions: of the embeddings, and of the fields' effects on the delay."""

    factor_precision: float
    delay_precision: float


@dataclass(frozen=True)
class Search:
    """A `Learner` for ratings, and for the parts and settings that `Newton` does not know.

    Attributes:
        offset: As in `Shrunk`.
    """

    recipe: Recipe
    trial: Trial
    context: FitContext
    offset: bool

    @property
    def _backbone(self) -> type[Backbone]:
        return self.recipe.backbone.resolve(Backbone)

    @property
    def is_free(self) -> bool:
        return self._backbone is FM and self.trial.factor_penalty is None

    def run(self, data: Dataset, pilot: Pilot) -> dict[Candidate, Fit]:
        """Each factor precision with the usual delay precision, and the others with the firmest."""
        precisions = _FACTOR_PRECISIONS if self.is_free else _FACTOR_PRECISIONS[1:]
        if self._backbone is PlainBackbone:  # It has no factors that we know of.
            precisions = precisions[:1]
        usual, *others = _DELAY_PRECISIONS
        candidates = [Candidate(precision, usual) for precision in precisions]
        candidates += [Candidate(precisions[0], precision) for precision in others]
        fits = self._train(self.recipe, data, pilot, candidates, self.context.loggers)
        fits = [one if one.failed else replace(one, outcome=in_numpy(one.model)) for one in fits]
        return dict(zip(candidates, fits, strict=True))

    def choose(self, losses: dict[Candidate, float], data: Dataset) -> list[Candidate]:
        """The best delay precision, and each close factor precision."""
        firmest = max(c.factor_precision for c in losses)
        plain = {c: loss for c, loss in losses.items() if c.factor_precision == firmest}
        delay = min(plain, key=plain.__getitem__).delay_precision
        usual = [c for c in losses if c.delay_precision == _DELAY_PRECISIONS[0]]
        usual.sort(key=losses.__getitem__)
        close = [c.factor_precision for c in usual if losses[c] <= losses[usual[0]] + CLOSE]
        if _ADDITIVE in close and not data.unbiased_validation:
            return [Candidate(_ADDITIVE, delay)]
        close = [precision for precision in close if precision != _ADDITIVE] or close
        count = min(max(_AVERAGED_ROWS // len(data.train), 1), _MOST_AVERAGED)
        if self._backbone is PlainBackbone:  # Each copy would be a fit of its own.
            count = 1
        return [Candidate(close[number % len(close)], delay) for number in range(count)]

    def final(self, data: Dataset, pilot: Pilot, chosen: list[Candidate]) -> Fit:
        """The mean of the chosen models, with its biases as a member apart if they can be."""
        recipe = self.recipe
        if chosen[0].factor_precision == _ADDITIVE:
            recipe = replace(recipe, backbone=_LOGREG)
            data = replace(data, encoder=replace(data.encoder, cross_bits=0))
        fits = self._train(recipe, data, pilot, chosen)
        if failed := [one for one in fits if one.failed]:
            return failed[0]
        models: list[Any] = [one.model for one in fits]
        networks = BackboneNetwork.stacked([model.members[0] for model in models])
        members: tuple[Member, ...] = tuple(each.scaled(1 / len(networks)) for each in networks)
        if recipe.backbone.resolve(Backbone) in _SEPARABLE:
            members = networks[0].split()
        delay = models[0].delay and DelayNetwork.stacked([model.delay for model in models])[0]
        note = f"embeddings too, averaged over {len(chosen)} fit(s)"
        if issubclass(recipe.backbone.resolve(Backbone), LogisticRegression):
            note = "no embeddings"
        model = replace(models[0], members=members, delay=delay)
        return replace(fits[0], outcome=model, notes=(note,))

    def _prior(self, pilot: Pilot) -> Prior:
        """The pilot's, unless the user's own `weight_decay` takes its place."""
        prior, decay = pilot.prior(), self.trial.weight_decay
        if decay is None:
            return prior
        return replace(
            prior,
            centres=prior.centres.scaled(0),
            spreads=[max(decay * prior.rows, 1e-12) ** -0.5] * len(prior.spreads),
            design_effects=np.ones_like(prior.design_effects),
        )

    def _train(
        self,
        recipe: Recipe,
        data: Dataset,
        pilot: Pilot,
        candidates: list[Candidate],
        loggers: Sequence[Any] = (),
    ) -> list[Fit]:
        given, rows, config = self.trial, len(data.train), self.context.trainer
        prior = self._prior(pilot)
        rate = np.average(data.train.converted, weights=data.train.weight)
        noise = math.sqrt(prior.rows * rate * (1 - rate))
        decay = given.weight_decay or 1 / prior.rows
        fixed = {k: v for k, v in vars(given).items() if v is not None and k != "seed"}
        trials = []
        for number, candidate in enumerate(candidates):
            trial = Trial(
                seed=given.seed * _MOST_AVERAGED + number,
                lr=None if self._backbone is PlainBackbone else _LR,
                weight_decay=decay,
                factor_penalty=candidate.factor_precision * noise / (prior.rows * decay),
                delay_weight_decay=candidate.delay_precision / prior.rows,
            )
            trials.append(replace(trial, **fixed))
        passes = max(math.ceil(_STEPS * (config.batch_size or usual_batch_size(rows)) / rows), 2)
        epochs = min(passes * math.ceil(rows / config.epoch_rows), config.max_epochs)
        config = replace(config, stopping="none", max_epochs=epochs)
        settings = {"prior": prior, "epochs": epochs, "offset": self.offset}
        recipe = replace(recipe, method=ComponentSpec("method", _SHRUNK, settings))
        data = replace(data, encoder=replace(data.encoder, pairs=prior.pairs))
        return Neural(recipe).fit(
            data, trials, replace(self.context, trainer=config, loggers=loggers)
        )
