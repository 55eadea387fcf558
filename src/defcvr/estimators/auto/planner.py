"""The steps of `method=auto`; docs/auto.md explains them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from scipy.special import expit

from defcvr.cohorts.clicks import RowModel
from defcvr.config.recipe import Recipe
from defcvr.config.trainer import TrainerConfig
from defcvr.config.trial import Trial
from defcvr.data.dataset import Dataset
from defcvr.errors import DefcvrError, counted
from defcvr.estimators.additive.pilot import Pilot
from defcvr.estimators.auto.change import Change, describe_level
from defcvr.estimators.auto.choices import Choices, choose
from defcvr.estimators.auto.correction import choose_correction
from defcvr.estimators.auto.cycles import find_cycles
from defcvr.estimators.auto.evidence import Evidence
from defcvr.estimators.auto.ids import with_ids_scaled
from defcvr.estimators.auto.learner import Learner
from defcvr.estimators.auto.level import with_mean
from defcvr.estimators.auto.newton import Newton
from defcvr.estimators.base import UNCORRECTED, Estimator, Fit, FitContext
from defcvr.estimators.delay_use import DelayUse
from defcvr.serving.members import Additive
from defcvr.serving.trees import Trees
from defcvr.system.threads import meanwhile, one_blas_thread, overlapping

_USUAL_BACKBONE = {"_target_": "defcvr.backbones.FM", "dim": 8}
_SEARCH_ROWS = 300_000
"""Choices are made on a sample of this size, so that their time does not grow with the log."""
_TREE_ROWS = 1_000_000
"""The trees see no more, as they keep their rows in memory. Ids need more, but are not theirs."""
_HUGE = 8_000_000
"""Beyond so many rows memory comes first: the steps run in turn, and the rows are not copied to add
the few validation rows."""


class Auto(Estimator):
    """Needs no tuning. A setting of the trial that the user does give is kept as given."""

    def fit(self, data: Dataset, trials: Sequence[Trial], context: FitContext) -> list[Fit]:
        with one_blas_thread(), overlapping(len(data.train) <= _HUGE):
            return self._fits(data, trials, context)

    def _fits(self, data: Dataset, trials: Sequence[Trial], context: FitContext) -> list[Fit]:
        if self.recipe.scheduler:
            raise DefcvrError("method=auto anneals its own learning rate. Remove scheduler=.")
        recipe = self.recipe
        if recipe.backbone.config() != _USUAL_BACKBONE:
            from defcvr.backbones import Backbone, as_backbone

            recipe = replace(recipe, backbone=as_backbone(recipe.backbone, biases=True))
            if not recipe.backbone.resolve(Backbone).side_features:
                data = replace(data, encoder=data.encoder.without_attributes())
        evidence = Evidence(DelayUse.of(recipe, data), choose_correction(data, recipe.selection))
        recipe = replace(recipe, selection=evidence.correction.selection)
        start, fits = _Start.of(data, evidence), []
        for at, trial in enumerate(trials):
            own = replace(context, loggers=context.loggers[at : at + 1])
            is_asked = _asks_for_gradients(self.recipe, trial, own.trainer)
            if not (is_asked or data.unbiased_validation):
                fit = _fit(Newton(trial, start.evidence), start, own.choices)
                fit = replace(fit, curves=[{"epoch": 0, "val/log_loss": fit.score}])
                for logger in own.loggers:
                    fit.log_to(logger)
            else:
                from defcvr.estimators.auto.search import Search

                fit = _fit(Search(recipe, trial, own, evidence.correction.offset), start)
            fits.append(fit)
        return fits

    @classmethod
    def is_thread_safe(cls, recipe: Recipe, trial: Trial, trainer: TrainerConfig) -> bool:
        return not _asks_for_gradients(recipe, trial, trainer)


@dataclass(frozen=True)
class _Start:
    """What all trials share. Ratings have only the first two: their times are simulated.

    Attributes:
        data: With what time explains as each row's `offset`.
        pilot: The fit before that was known.
        cycles: The part of the offsets that recurs.
    """

    data: Dataset
    evidence: Evidence
    change: Change | None = None
    pilot: Pilot | None = None
    cycles: Additive = field(default_factory=lambda: Additive(0.0))

    @classmethod
    def of(cls, data: Dataset, evidence: Evidence) -> "_Start":
        if data.unbiased_validation:
            return cls(data, evidence)
        delay, curve = evidence.delay, data.curve
        delay.rows(data)  # If it does not apply, it says so first.
        change = Change(evidence.correction, delay.is_mature, delay.corrects or delay.is_oracle)
        with_paces = meanwhile(evidence.with_paces, data)
        pilot = evidence.pilot(data.sampled(_SEARCH_ROWS))
        effects = pilot.estimate
        cycles = find_cycles(pilot.rows.table, data.encoder, pilot.rows.arrived, effects)
        model = RowModel(
            lambda codes: expit(effects.logit(codes) + cycles.logit(codes)),
            lambda _, age: curve.arrived(age),
        )
        timed, change = change.with_offsets(data, model, cycles)
        return cls(timed, with_paces(), change, pilot, cycles)


def _asks_for_gradients(recipe: Recipe, trial: Trial, trainer: TrainerConfig) -> bool:
    """Whether the user has set something that only Lightning can honour."""
    return bool(
        recipe.backbone.config() != _USUAL_BACKBONE
        or not DelayUse.usual(recipe)
        or recipe.selection.config() != UNCORRECTED
        or trial != Trial(trial.seed)
        or recipe.callbacks
        or trainer.lightning
        or trainer.distributed
        or trainer.accelerator != "cpu"
    )


def _fit(learner: Learner[Any], start: _Start, kept: Choices | None = None) -> Fit:
    """`kept` are another fit's choices. Few rows need their own, and get them quickly."""
    if kept and len(start.evidence.delay.rows(start.data)) < _SEARCH_ROWS / 2:
        kept = None
    data = whole = start.data
    needs_validation = data.unbiased_validation or start.evidence.delay.is_oracle
    if not needs_validation and len(data.train) <= _HUGE:
        whole = data.with_validation_in_training()
    fit = _fit_rows(learner, start, whole, kept)
    if fit.failed or not start.change:
        return fit
    model = start.change.levelled(fit.model, whole)
    return replace(fit, outcome=model, notes=(*fit.notes, *describe_level(model, whole.train)))


def _fit_rows(learner: Learner[Any], start: _Start, whole: Dataset, kept: Choices | None) -> Fit:
    """All but the level. `whole` is the data of the last fit."""
    data, evidence, cycles = start.data, start.evidence, start.cycles
    plain = meanwhile(evidence.pilot, whole, start.pilot)
    paired = meanwhile(lambda: plain().with_pairs())
    choices = kept or choose(learner, evidence, data, data.sampled(_SEARCH_ROWS))
    if choices.searched.failed:
        return choices.searched
    pilot = paired() if choices.pairs else plain()
    with_trees = meanwhile(_with_last_trees, choices, evidence, pilot, whole)
    final = learner.final(whole, pilot, choices.candidates)
    if final.failed:
        return final
    choices, trees = with_trees()
    choices = replace(choices, form=(bool(pilot.pairs), len(final.model.members)))
    if kept and kept.form != choices.form:  # The trees would have to make up for what it lacks.
        return _fit_rows(learner, start, whole, None)

    model = choices.blend.of(with_ids_scaled(final.model, choices.id_share), trees, whole)
    if evidence.correction.offset:
        random = data.validation
        model = with_mean(model, random.apply(model.logit), float(random.converted.mean()))
    if cycles.tables:
        model = replace(model, members=(*model.members, cycles))
    notes = evidence.correction.note, *_describe(pilot, final.notes[0], choices, cycles)
    # The last fit has seen the validation rows, so the score before it is the honest one.
    facts = {} if kept else {"val/log_loss": choices.searched.score}
    facts = final.facts | facts | {"train/members": len(choices.candidates)}
    return Fit(learner.trial, model, facts, choices.searched.curves, notes, choices)


def _with_last_trees(
    choices: Choices, evidence: Evidence, pilot: Pilot, whole: Dataset
) -> tuple[Choices, Trees | None]:
    choices = choices.complete()
    if choices.boosting is None:
        return choices, None
    rows = pilot.rows if pilot.stride == 1 else evidence.rows(whole.sampled(_TREE_ROWS))
    return choices, choices.boosting.trees(pilot, rows, choices.rounds)


def _describe(pilot: Pilot, rest: str, choices: Choices, cycles: Additive) -> list[str]:
    """`rest` is what the model has beside its biases."""
    columns, blend = pilot.encoder.columns, choices.blend
    biases = "a bias for each value"
    if pairs := [f"{columns[a].name} x {columns[b].name}" for a, b in pilot.pairs]:
        biases += f", and for each combination of {', '.join(pairs)}"
    if choices.boosting:
        rest += f"; blended with {counted(choices.rounds, 'tree')}, which weigh {blend.share:.0%}"
    notes = [f"Model: {biases}; {rest}."]
    if blend.scale <= 0.9:
        notes.append(f"Effects weaken on later clicks, so they are scaled to {blend.scale:.0%}.")
    if choices.id_share <= 0.9:
        share = f"{choices.id_share:.0%}"
        notes.append(f"Effects weaken on later clicks, so those of ids are scaled to {share}.")
    if choices.boosting and (half_life := choices.boosting.half_life):
        days = f"{half_life:.3g} days"
        notes.append(f"Recency: effects change, so the trees halve a click's weight every {days}.")
    if names := " and ".join(columns[at].name for at in cycles.columns):
        notes.append(f"Time of click: predictions use the {names}, if they are given a click time.")
    return notes
