"""The steps of `method=auto`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from defcvr.backbones import FFM, FM, Backbone, LogisticRegression
from defcvr.cohorts.clicks import RowModel
from defcvr.config.recipe import Recipe
from defcvr.config.spec import ComponentSpec
from defcvr.config.trainer import TrainerConfig
from defcvr.config.trial import Trial
from defcvr.data.dataset import Dataset
from defcvr.data.encoder import Numeric
from defcvr.data.table import Table
from defcvr.data.weights import sampling_noise, worth
from defcvr.delays import Delay, Mature, Oracle
from defcvr.errors import NotApplicableError
from defcvr.methods.auto.change import Change, describe_level
from defcvr.methods.auto.correction import Correction, choose_correction
from defcvr.methods.auto.fading import Name, Terms, replayed, shortfall
from defcvr.methods.auto.level import with_mean
from defcvr.methods.auto.pilot import Prior, find_prior
from defcvr.methods.base import Method, Run
from defcvr.methods.result import Fit
from defcvr.serving.predictor import Predictor
from defcvr.stacking import Setup
from defcvr.system.progress import progress

_LR, _STEPS = 0.04, 200
_SEARCH_ROWS = 400_000
_ADDITIVE = 1e3
_FACTOR_PRECISIONS = (_ADDITIVE, 1.0, 0.5, 0.25, 0.12, 0.06)
"""In units of the noise in a sum over all rows, which a factor must outweigh to leave 0."""
_DELAY_PRECISIONS = (50.0, 10.0, 400.0)
_CLOSE = 2.0
"""Candidates whose validation log likelihood is this near the best are averaged with it."""
_MEMBER_ROWS, _MOST_MEMBERS = 400_000, 12
_LOGREG = ComponentSpec("backbone", "defcvr.backbones.LogisticRegression")
_SHRUNK = "defcvr.methods.auto.shrunk.Shrunk"


class Auto(Method):
    """Needs no tuning. A setting of the trial that the user does give is kept as given."""

    @classmethod
    def plan(
        cls,
        recipe: Recipe,
        data: Dataset,
        trials: Sequence[Trial],
        training: TrainerConfig,
        run: Run,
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
    training: TrainerConfig
    run: Run

    def fit(self, data: Dataset) -> Fit:
        delay = self.recipe.delay.resolve(Delay)
        # The click times of ratings are simulated, so only a log can change.
        change = None
        if not data.unbiased_validation:
            self._delay(data).rows(data)  # A correction that does not apply says so first.
            change = Change(self.correction, delay is Mature, delay.corrects or delay is Oracle)
            pilot, curve = self._prior(data.sampled(_SEARCH_ROWS)), data.curve
            data = change.with_offsets(data, RowModel(pilot.cvr, lambda _, age: curve.arrived(age)))
        sample = data.sampled(_SEARCH_ROWS)
        usual, *others = _DELAY_PRECISIONS
        precisions = _FACTOR_PRECISIONS[not self._may_drop_factors :]
        candidates = [_Candidate(precision, usual) for precision in precisions]
        candidates += [_Candidate(precisions[0], precision) for precision in others]
        searched = self._train(self.recipe, sample, self._prior(sample), candidates)
        scores = dict(zip(candidates, (one.score for one in searched), strict=True))
        best = min(searched, key=lambda one: one.score)
        if best.failed:
            return best
        members = self._members(scores, data)

        apart = data.unbiased_validation or delay is Oracle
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
        model = Predictor.averaging([one.model for one in final])
        if self.correction.offset:
            model = with_mean(model, data.validation.codes(), data.validation.converted)
        slopes: dict[Name, float] = {}
        lift = 1.0
        if not apart:
            model, slopes, lift = self._carry_over(recipe, whole, members[0], Terms(model, prior))
        notes = [self.correction.note, *_describe(prior, data, model, len(members), slopes)]
        if change:
            model = change.levelled(model, whole, lift)
            notes += describe_level(model, whole.train)
        # The final fit has seen the validation rows, so the search's score is the honest one.
        facts = final[0].facts | {"val/log_loss": best.score, "train/members": len(members)}
        return Fit(self.trial, model, facts, best.curves, tuple(notes))

    @property
    def _may_drop_factors(self) -> bool:
        """Only the preset's FM is `auto`'s to simplify. What the user chose is what is stored."""
        return self.recipe.backbone.resolve(Backbone) is FM and self.trial.factor_penalty is None

    def _carry_over(
        self, recipe: Recipe, data: Dataset, candidate: _Candidate, final: Terms
    ) -> tuple[Predictor, dict[Name, float], float]:
        """The model for later clicks, if clearly not all of each term holds for them.

        Beside it, the share of each term that does hold, and the `shortfall` of its level.
        """
        unchanged: tuple[Predictor, dict[Name, float], float] = final.model, {}, 1.0
        scalable = issubclass(recipe.backbone.resolve(Backbone), FM | FFM | LogisticRegression)
        if not scalable or (replay := replayed(data.sampled(_SEARCH_ROWS))) is None:
            return unchanged
        try:
            prior = self._prior(replay)
            [one] = self._train(recipe, replay, prior, [candidate])
        except NotApplicableError:  # Such as no mature row yet, on the earlier day.
            return unchanged
        later = replay.validation
        later = replace(later, propensity=self.correction.propensity(later.propensity))
        if one.failed or not (
            slopes := (then := Terms(one.model, prior)).slopes(later, final.model)
        ):
            return unchanged
        model = final.scaled(slopes, data.train)
        return model, slopes, shortfall(then.scaled(slopes, replay.train), model, replay)

    def _delay(self, data: Dataset) -> Delay:
        stack = Setup(data.encoder, data.curve, [Trial()], self.recipe.backbone, hollow=True)
        return self.recipe.delay.build(Delay, stack)

    def _prior(self, data: Dataset) -> Prior:
        delay = self._delay(data)
        table = delay.rows(data)
        table = replace(table, propensity=self.correction.propensity(table.propensity))
        with progress("Setting the priors"):
            curve = data.curve if delay.corrects else None
            prior = find_prior(table, data.encoder, curve, is_log=not data.unbiased_validation)
        if (decay := self.trial.weight_decay) is None:
            return prior
        spread = max(decay * prior.rows, 1e-12) ** -0.5
        return replace(prior, spreads=[spread] * len(prior.spreads), centres=0 * prior.centres)

    def _members(self, scores: dict[_Candidate, float], data: Dataset) -> list[_Candidate]:
        """The final fit's trials: the best delay penalty, and each close factor penalty."""
        firmest = max(c.factor_precision for c in scores)
        plain = {c: score for c, score in scores.items() if c.factor_precision == firmest}
        delay = min(plain, key=plain.__getitem__).delay_precision
        usual = [c for c in scores if c.delay_precision == _DELAY_PRECISIONS[0]]
        usual.sort(key=scores.__getitem__)
        limit = scores[usual[0]] + _CLOSE / _worth(data.validation)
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
        rate = np.average(data.train.converted, weights=data.train.weight)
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
        recipe = replace(recipe, schedule=ComponentSpec("method", _SHRUNK, settings))
        data = replace(data, encoder=replace(data.encoder, pairs=prior.pairs))
        return self.run(recipe, data, trials, replace(training, stopping="none", max_epochs=epochs))


def _worth(table: Table) -> float:
    """In clicks, whatever the propensities."""
    return float(worth(replace(table, propensity=None)).sum()) / sampling_noise(table)


def _describe(
    prior: Prior, data: Dataset, model: Predictor, members: int, slopes: dict[Name, float]
) -> list[str]:
    names = [field.name for field in data.encoder.fields]
    pairs = ", ".join(f"{names[first]} x {names[second]}" for first, second in prior.pairs)
    notes = [
        f"Model: a bias for each value{f', and for each combination of {pairs}' * bool(pairs)}; "
        + (
            "no embeddings."
            if model.network.backbone.factors is None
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
    return notes
