"""The steps of `method=auto`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from defcvr.backbones import FFM, FM, Backbone, LogisticRegression
from defcvr.data.dataset import Dataset
from defcvr.data.encoder import Numeric
from defcvr.delays import Delay, Oracle, Piecewise
from defcvr.errors import NotApplicableError
from defcvr.methods.auto.correction import Correction, choose_correction
from defcvr.methods.auto.fading import Name, Terms, replayed
from defcvr.methods.auto.level import with_mean
from defcvr.methods.auto.pilot import Prior, find_prior
from defcvr.methods.base import Method, Run
from defcvr.methods.result import Fit
from defcvr.model import Model
from defcvr.parts import Part
from defcvr.progress import progress
from defcvr.recipe import Recipe, Training
from defcvr.stacking import Setup
from defcvr.trial import Trial

_LR, _STEPS = 0.04, 200
_SEARCH_ROWS = 400_000
_ADDITIVE = 1e3
_FACTOR_PRECISIONS = (_ADDITIVE, 1.0, 0.5, 0.25, 0.12, 0.06)
"""In units of the noise in a sum over all rows, which a factor must outweigh to leave 0."""
_DELAY_PRECISIONS = (50.0, 10.0, 400.0)
_CLOSE = 2.0
"""Candidates whose validation log likelihood is this near the best are averaged with it."""
_MEMBER_ROWS, _MOST_MEMBERS = 400_000, 12
_LOGREG = Part("backbone", "defcvr.backbones.LogisticRegression")
_SHRUNK = "defcvr.methods.auto.shrunk.Shrunk"


class Auto(Method):
    """Needs no tuning. A setting of the trial that the user does give is kept as given."""

    @classmethod
    def plan(
        cls, recipe: Recipe, data: Dataset, trials: Sequence[Trial], training: Training, run: Run
    ) -> list[Fit]:
        if not recipe.backbone.resolve(Backbone).side_features:
            data = replace(data, encoder=data.encoder.without_attributes())
        correction = choose_correction(data, recipe.selection)
        recipe = replace(recipe, selection=correction.selection)
        return [_Steps(recipe, correction, trial, training, run).fit(data) for trial in trials]


@dataclass(frozen=True)
class _Candidate:
    factor_precision: float
    delay_precision: float


@dataclass(frozen=True)
class _Steps:
    recipe: Recipe
    correction: Correction
    trial: Trial
    training: Training
    run: Run

    def fit(self, data: Dataset) -> Fit:
        sample = data.sampled(_SEARCH_ROWS)
        usual, *others = _DELAY_PRECISIONS
        candidates = [_Candidate(precision, usual) for precision in _FACTOR_PRECISIONS]
        candidates += [_Candidate(_ADDITIVE, precision) for precision in others]
        searched = self._train(self.recipe, sample, self._prior(sample), candidates)
        scores = dict(zip(candidates, (one.score for one in searched), strict=True))
        best = min(searched, key=lambda one: one.score)
        if best.failed:
            return best
        members = self._members(scores, data)

        apart = data.unbiased_validation or self.recipe.delay.resolve(Delay) is Oracle
        whole = data if apart else data.with_validation_in_training()
        recipe, additive = self.recipe, members[0].factor_precision == _ADDITIVE
        if additive:
            recipe = replace(recipe, backbone=_LOGREG)
            whole = replace(whole, encoder=replace(whole.encoder, cross_bits=0))
        prior = self._prior(whole)
        final = self._train(recipe, whole, prior, members)
        for one in final:
            if one.failed:
                return one
        model = Model.averaging([one.model for one in final])
        if self.correction.offset:
            model = with_mean(model, data.validation.codes(), data.validation.converted)
        if slopes := {} if apart else self._carry_over(recipe, whole, members[0], model):
            model = Terms(model, prior).scaled(slopes, whole.train)
        # The final fit has seen the validation rows, so the search's score is the honest one.
        facts = final[0].facts | {"val/log_loss": best.score, "train/members": len(members)}
        notes = (self.correction.note, *_describe(prior, data, additive, len(members), slopes))
        return Fit(self.trial, model, facts, best.curves, notes)

    def _carry_over(
        self, recipe: Recipe, data: Dataset, candidate: _Candidate, final: Model
    ) -> dict[Name, float]:
        """The share of each term that holds for later clicks, if clearly not all of it does."""
        scalable = issubclass(recipe.backbone.resolve(Backbone), FM | FFM | LogisticRegression)
        if not scalable or (earlier := replayed(data.sampled(_SEARCH_ROWS))) is None:
            return {}
        try:
            prior = self._prior(earlier)
            [one] = self._train(recipe, earlier, prior, [candidate])
        except NotApplicableError:  # Such as no mature row yet, on the earlier day.
            return {}
        later = earlier.validation
        later = replace(later, propensity=self.correction.propensity(later.propensity))
        return {} if one.failed else Terms(one.model, prior).slopes(later, final)

    def _prior(self, data: Dataset) -> Prior:
        stack = Setup(data.encoder, data.curve, [Trial()], self.recipe.backbone, hollow=True)
        delay = self.recipe.delay.build(Delay, stack)
        table = delay.rows(data)
        table = replace(table, propensity=self.correction.propensity(table.propensity))
        # The click times of ratings are simulated, so only a log can drift.
        drifts = isinstance(delay, Piecewise) and not data.unbiased_validation
        with progress("Setting the priors"):
            prior = find_prior(table, data.encoder, data.curve if delay.corrects else None, drifts)
        if (decay := self.trial.weight_decay) is None:
            return prior
        spread = max(decay * prior.rows, 1e-12) ** -0.5
        return replace(prior, spreads=[spread] * len(prior.spreads), centres=0 * prior.centres)

    def _members(self, scores: dict[_Candidate, float], data: Dataset) -> list[_Candidate]:
        """The final fit's trials: the best delay penalty, and each close factor penalty."""
        additive = {c: score for c, score in scores.items() if c.factor_precision == _ADDITIVE}
        delay = min(additive, key=additive.__getitem__).delay_precision
        usual = [c for c in scores if c.delay_precision == _DELAY_PRECISIONS[0]]
        usual.sort(key=scores.__getitem__)
        limit = scores[usual[0]] + _CLOSE / len(data.validation)
        close = [c.factor_precision for c in usual if scores[c] <= limit]
        if _ADDITIVE in close and not data.unbiased_validation:
            return [_Candidate(_ADDITIVE, delay)]
        close = [precision for precision in close if precision != _ADDITIVE] or close
        count = min(max(_MEMBER_ROWS // len(data.train), 1), _MOST_MEMBERS)
        return [_Candidate(close[number % len(close)], delay) for number in range(count)]

    def _train(
        self, recipe: Recipe, data: Dataset, prior: Prior, candidates: list[_Candidate]
    ) -> list[Fit]:
        given, rows, training = self.trial, len(data.train), self.training
        rate = data.train.converted.mean()
        noise = math.sqrt(prior.rows * rate * (1 - rate))
        decay = given.weight_decay or 1 / prior.rows
        trials = [
            replace(
                Trial(
                    seed=given.seed * _MOST_MEMBERS + number,
                    lr=_LR,
                    weight_decay=decay,
                    factor_penalty=candidate.factor_precision * noise / (prior.rows * decay),
                    delay_weight_decay=candidate.delay_precision / prior.rows,
                ),
                **{k: v for k, v in vars(given).items() if v is not None and k != "seed"},
            )
            for number, candidate in enumerate(candidates)
        ]
        passes = max(math.ceil(_STEPS * training.batch_size_for(rows) / rows), 2)
        epochs = min(passes * math.ceil(rows / training.epoch_rows), training.max_epochs)
        settings = {"prior": prior, "epochs": epochs, "offset": self.correction.offset}
        recipe = replace(recipe, schedule=Part("method", _SHRUNK, settings))
        data = replace(data, encoder=replace(data.encoder, pairs=prior.pairs))
        if prior.drift:
            arguments = recipe.delay.arguments | {"drift": prior.drift}
            recipe = replace(recipe, delay=replace(recipe.delay, arguments=arguments))
        return self.run(recipe, data, trials, replace(training, stopping="none", max_epochs=epochs))


def _describe(
    prior: Prior, data: Dataset, additive: bool, members: int, slopes: dict[Name, float]
) -> list[str]:
    names = [field.name for field in data.encoder.fields]
    pairs = ", ".join(f"{names[first]} x {names[second]}" for first, second in prior.pairs)
    notes = [
        f"Model: a bias for each value{f', and for each combination of {pairs}' * bool(pairs)}; "
        + (
            "embeddings did not improve the validation score."
            if additive
            else f"embeddings too, averaged over {members} fit(s)."
        )
    ]
    # Nearly all of a number's effect is its smooth curve, and nearly none of a text field's.
    shares = {
        field.name: slopes.get(("smooth" if isinstance(field, Numeric) else "own", at), 1)
        for at, field in enumerate(data.encoder.fields)
    }
    if faded := [f"{name} to {share:.0%}" for name, share in shares.items() if share < 0.9]:
        notes.append(
            f"Fading: effects weaken on later clicks, so they are scaled: {', '.join(faded)}."
        )
    if prior.drift:
        change = math.expm1(-np.mean([excess for _, excess in prior.drift]))
        notes.append(
            f"Drift: predictions are for the cut-off, where the odds are {change:+.0%} from the "
            "log's mean."
        )
    return notes
