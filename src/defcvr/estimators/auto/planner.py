"""The steps of `method=auto`; docs/auto.md explains them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from defcvr.backbones import FFM, FM, MF, Backbone, LogisticRegression, PlainBackbone, as_backbone
from defcvr.cohorts.clicks import RowModel
from defcvr.config.recipe import Recipe
from defcvr.config.spec import ComponentSpec
from defcvr.config.trainer import usual_batch_size
from defcvr.config.trial import Trial
from defcvr.data.dataset import Dataset
from defcvr.data.encoder import Numeric
from defcvr.data.weights import sampling_noise, worth
from defcvr.delays import Delay, Mature, Oracle
from defcvr.errors import DefcvrError, NotApplicableError
from defcvr.estimators.additive.backfitting import Prior, find_prior
from defcvr.estimators.auto.change import Change, describe_level
from defcvr.estimators.auto.correction import Correction, choose_correction
from defcvr.estimators.auto.fading import Name, Terms, shortfall
from defcvr.estimators.auto.level import with_mean
from defcvr.estimators.base import Estimator, Fit, FitContext, untrained_delay
from defcvr.estimators.neural import Neural
from defcvr.estimators.replay import replayed
from defcvr.serving.members import Member
from defcvr.serving.networks import BackboneNetwork, DelayNetwork
from defcvr.serving.predictor import Predictor
from defcvr.system.progress import progress

_LR, _STEPS = 0.04, 200
"""Annealed to 0 over this many steps, Adam ends close to the optimum from the pilot's start."""
_SEARCH_ROWS = 400_000
"""The search sees a sample of this size, so that its time does not grow with the log."""
_ADDITIVE = 1e3
"""A penalty on the factors so firm that the model is additive."""
_FACTOR_PRECISIONS: tuple[float, ...] = (_ADDITIVE, 1.0, 0.5, 0.25, 0.12, 0.06)
"""In units of the noise in a sum over all rows, which a factor must outweigh to leave 0."""
_DELAY_PRECISIONS = (50.0, 10.0, 400.0)
"""Of the fields' effects on the delay: the usual prior, a loose one and a firm one."""
_CLOSE = 2.0
"""Candidates whose validation log likelihood is this near the best are averaged with it."""
_AVERAGED_ROWS, _MOST_AVERAGED = 400_000, 12
"""The last fit has as many copies as keep their rows within this: small data gains the most."""
_SEPARABLE: tuple[type, ...] = (LogisticRegression, FM, MF, FFM)
"""The backbones whose logit is their biases plus a rest that does not depend on those."""
_LOGREG = ComponentSpec("backbone", "defcvr.backbones.LogisticRegression")
_SHRUNK = "defcvr.estimators.auto.shrunk.Shrunk"


class Auto(Estimator):
    """Needs no tuning. A setting of the trial that the user does give is kept as given."""

    def fit(self, data: Dataset, trials: Sequence[Trial], context: FitContext) -> list[Fit]:
        if self.recipe.scheduler:
            raise DefcvrError("method=auto anneals its own learning rate. Remove scheduler=.")
        backbone = as_backbone(self.recipe.backbone, biases=True)
        if not backbone.resolve(Backbone).side_features:
            data = replace(data, encoder=data.encoder.without_attributes())
        correction = choose_correction(data, self.recipe.selection)
        recipe = replace(self.recipe, backbone=backbone, selection=correction.selection)
        fits = []
        for at, trial in enumerate(trials):
            own = replace(context, loggers=context.loggers[at : at + 1])
            fits.append(_Steps(recipe, correction, trial, own).fit(data))
        return fits


@dataclass(frozen=True)
class _Candidate:
    """Prior precisions: of the embeddings, and of the fields' effects on the delay."""

    factor_precision: float
    delay_precision: float


@dataclass(frozen=True)
class _Steps:
    """One trial of `auto`."""

    recipe: Recipe
    correction: Correction
    trial: Trial
    context: FitContext

    def fit(self, data: Dataset) -> Fit:
        delay, change = self.recipe.delay.resolve(Delay), None
        if not data.unbiased_validation:  # The click times of ratings are simulated, and steady.
            untrained_delay(self.recipe, data).rows(data)  # If it does not apply, it says so first.
            change = Change(self.correction, delay is Mature, delay.corrects or delay is Oracle)
            pilot, curve = self._prior(data.sampled(_SEARCH_ROWS)), data.curve
            data = change.with_offsets(data, RowModel(pilot.cvr, lambda _, age: curve.arrived(age)))

        searched = self._search(data.sampled(_SEARCH_ROWS))
        best = min(searched.values(), key=lambda one: one.score)
        if best.failed:
            return best
        chosen = self._choose({each: one.score for each, one in searched.items()}, data)

        keeps_validation = data.unbiased_validation or delay is Oracle
        whole = data if keeps_validation else data.with_validation_in_training()
        recipe = self.recipe
        if chosen[0].factor_precision == _ADDITIVE:
            recipe = replace(recipe, backbone=_LOGREG)
            whole = replace(whole, encoder=replace(whole.encoder, cross_bits=0))
        prior = self._prior(whole)
        final = self._averaged(recipe, whole, prior, chosen)
        if final.failed:
            return final

        model = final.model
        if self.correction.offset:
            model = with_mean(model, data.validation.wide_codes(), data.validation.converted)
        slopes: dict[Name, float] = {}
        lift = 1.0
        if not keeps_validation:
            model, slopes, lift = self._carry_over(recipe, whole, chosen[0], Terms(model, prior))
        notes = [self.correction.note, *_describe(prior, model, len(chosen), slopes)]
        if change:
            model = change.levelled(model, whole, lift)
            notes += describe_level(model, whole.train)
        # The final fit has seen the validation rows, so the search's score is the honest one.
        facts = final.facts | {"val/log_loss": best.score, "train/members": len(chosen)}
        return Fit(self.trial, model, facts, best.curves, tuple(notes))

    @property
    def _backbone(self) -> type[Backbone]:
        return self.recipe.backbone.resolve(Backbone)

    def _prior(self, data: Dataset) -> Prior:
        delay = untrained_delay(self.recipe, data)
        table = delay.rows(data)
        table = replace(table, propensity=self.correction.propensity(table.propensity))
        with progress("Setting the priors"):
            curve = data.curve if delay.corrects else None
            prior = find_prior(table, data.encoder, curve, is_log=not data.unbiased_validation)
        if (decay := self.trial.weight_decay) is None:
            return prior
        spread = max(decay * prior.rows, 1e-12) ** -0.5
        return replace(
            prior, spreads=[spread] * len(prior.spreads), centres=prior.centres.scaled(0)
        )

    def _search(self, data: Dataset) -> dict[_Candidate, Fit]:
        """Each factor precision with the usual delay precision, and the others with the firmest."""
        # Only the preset's FM is `auto`'s to simplify. What the user chose is what is stored.
        may_be_additive = self._backbone is FM and self.trial.factor_penalty is None
        precisions = _FACTOR_PRECISIONS if may_be_additive else _FACTOR_PRECISIONS[1:]
        if self._backbone is PlainBackbone:  # It has no factors that we know of.
            precisions = precisions[:1]
        usual, *others = _DELAY_PRECISIONS
        candidates = [_Candidate(precision, usual) for precision in precisions]
        candidates += [_Candidate(precisions[0], precision) for precision in others]
        fits = self._train(self.recipe, data, self._prior(data), candidates, self.context.loggers)
        return dict(zip(candidates, fits, strict=True))

    def _choose(self, scores: dict[_Candidate, float], data: Dataset) -> list[_Candidate]:
        """The final fit's trials: the best delay penalty, and each close factor penalty."""
        firmest = max(c.factor_precision for c in scores)
        plain = {c: score for c, score in scores.items() if c.factor_precision == firmest}
        delay = min(plain, key=plain.__getitem__).delay_precision
        usual = [c for c in scores if c.delay_precision == _DELAY_PRECISIONS[0]]
        usual.sort(key=scores.__getitem__)
        held_out = replace(data.validation, propensity=None)
        limit = scores[usual[0]] + _CLOSE * sampling_noise(held_out) / worth(held_out).sum()
        close = [c.factor_precision for c in usual if scores[c] <= limit]
        if _ADDITIVE in close and not data.unbiased_validation:
            return [_Candidate(_ADDITIVE, delay)]
        close = [precision for precision in close if precision != _ADDITIVE] or close
        count = min(max(_AVERAGED_ROWS // len(data.train), 1), _MOST_AVERAGED)
        if self._backbone is PlainBackbone:  # Each copy would be a fit of its own.
            count = 1
        return [_Candidate(close[number % len(close)], delay) for number in range(count)]

    def _averaged(
        self, recipe: Recipe, data: Dataset, prior: Prior, candidates: list[_Candidate]
    ) -> Fit:
        """The mean of the candidates' models, with its biases as a member apart if they can be."""
        fits = self._train(recipe, data, prior, candidates)
        if failed := [one for one in fits if one.failed]:
            return failed[0]
        models: list[Any] = [one.model for one in fits]
        networks = BackboneNetwork.stacked([model.members[0] for model in models])
        members: tuple[Member, ...] = tuple(each.scaled(1 / len(networks)) for each in networks)
        if recipe.backbone.resolve(Backbone) in _SEPARABLE:
            members = networks[0].split()
        delay = models[0].delay and DelayNetwork.stacked([model.delay for model in models])[0]
        return replace(fits[0], outcome=replace(models[0], members=members, delay=delay))

    def _carry_over(
        self, recipe: Recipe, data: Dataset, candidate: _Candidate, final: Terms
    ) -> tuple[Predictor, dict[Name, float], float]:
        """The model for later clicks, if clearly not all of each term holds for them.

        Beside it, the share of each term that does hold, and the `shortfall` of its level.
        """
        unchanged: tuple[Predictor, dict[Name, float], float] = final.model, {}, 1.0
        separable = recipe.backbone.resolve(Backbone) in _SEPARABLE
        if not separable or (replay := replayed(data.sampled(_SEARCH_ROWS))) is None:
            return unchanged
        try:
            prior = self._prior(replay)
            earlier = self._averaged(recipe, replay, prior, [candidate])
        except NotApplicableError:  # Such as no mature row yet, on the earlier day.
            return unchanged
        if earlier.failed:
            return unchanged
        then, later = Terms(earlier.model, prior), replay.validation
        later = replace(later, propensity=self.correction.propensity(later.propensity))
        if not (slopes := then.slopes(later, final.model)):
            return unchanged
        model = final.scaled(slopes, data.train)
        return model, slopes, shortfall(then.scaled(slopes, replay.train), model, replay)

    def _train(
        self,
        recipe: Recipe,
        data: Dataset,
        prior: Prior,
        candidates: list[_Candidate],
        loggers: Sequence[Any] = (),
    ) -> list[Fit]:
        given, rows, config = self.trial, len(data.train), self.context.trainer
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
        settings = {"prior": prior, "epochs": epochs, "offset": self.correction.offset}
        recipe = replace(recipe, method=ComponentSpec("method", _SHRUNK, settings))
        data = replace(data, encoder=replace(data.encoder, pairs=prior.pairs))
        return Neural(recipe).fit(
            data, trials, replace(self.context, trainer=config, loggers=loggers)
        )


def _describe(prior: Prior, model: Predictor, copies: int, slopes: dict[Name, float]) -> list[str]:
    fields = model.encoder.fields
    biases = "a bias for each value"
    if pairs := [f"{fields[first].name} x {fields[second].name}" for first, second in prior.pairs]:
        biases += f", and for each combination of {', '.join(pairs)}"
    rest = "no embeddings"
    for member in model.members:
        if isinstance(member, BackboneNetwork) and not isinstance(
            member.module, LogisticRegression
        ):
            rest = f"embeddings too, averaged over {copies} fit(s)"
    notes = [f"Model: {biases}; {rest}."]
    # Nearly all of a number's effect is its smooth curve, and nearly none of a text field's.
    shares = {
        field.name: slopes.get(("smooth" if isinstance(field, Numeric) else "own", (at,)), 1)
        for at, field in enumerate(fields)
    }
    if faded := [f"{name} to {share:.0%}" for name, share in shares.items() if share < 0.9]:
        notes.append(
            f"Fading: effects weaken on later clicks, so they are scaled: {', '.join(faded)}."
        )
    return notes
