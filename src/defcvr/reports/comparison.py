"""The numbers behind a report: each seed's chosen trial, the scores, and the tests among them."""

import fnmatch
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from defcvr.errors import DefcvrError
from defcvr.reports.records import Record, Study
from defcvr.reports.scores import cost, metric_label, shown_metrics
from defcvr.reports.significance import holm, mean_and_error, paired_p_value
from defcvr.reports.trials import (
    Frozen,
    choose,
    describe,
    failure,
    failures_sentence,
    frozen,
    group,
    is_number,
    score,
    setting_text,
    varied,
)

LEVEL = 0.05
_LISTED = 4


@dataclass(frozen=True)
class Contrast:
    """A paired test of one method against the best baseline.

    Attributes:
        difference: The method's mean score less the baseline's, over the seeds that both have.
    """

    baseline: str
    seeds: int
    difference: float
    better: bool
    p_value: float
    adjusted: float

    @property
    def significant(self) -> bool:
        return self.adjusted < LEVEL


@dataclass(frozen=True)
class Outcome:
    """One method's mean score on one metric under one condition."""

    mean: float
    error: float | None
    best: bool
    contrast: Contrast | None


class Comparison:
    """Methods compared under one protocol.

    Attributes:
        methods: Those with results, in the study's order, references last.
        chosen: The trial that validation chose for each method, condition and seed.
        conditions: A method without one of their keys stands under all values of that key.
        units: All trials, by method, condition and seed.
        trials: The chosen trials, by condition and method.
        outcomes: By condition, metric and method.
        warnings: What is missing or failed.
    """

    def __init__(self, records: Sequence[Record], study: Study) -> None:
        self.study = study
        self.records = [record for record in records if record.method not in study.skipped]
        usable = [record for record in self.records if failure(record, study.select) is None]
        _check_protocol(usable)
        self.units = group(self.records, lambda r: (r.method, frozen(r.condition), r.seed))
        picks = {unit: choose(trials, study.select) for unit, trials in self.units.items()}
        chosen = [trial for trial in picks.values() if trial is not None]
        if not chosen:
            reason = f"No job has a {study.select} to choose settings by; keep validation rows."
            reason = reason if usable else failures_sentence(records, study.select)
            raise DefcvrError(f"There is nothing to report. {reason}")

        self.protocol = chosen[0].protocol
        present = dict.fromkeys(trial.method for trial in chosen)
        ordered = [
            method for method in dict.fromkeys([*study.methods, *present]) if method in present
        ]
        self.methods = sorted(ordered, key=lambda method: method in study.references)
        self.keys = list(dict.fromkeys(key for trial in chosen for key in trial.condition))
        self._levels = varied(trial.condition for trial in chosen)
        self.chosen = sorted(
            chosen, key=lambda t: (self.methods.index(t.method), self._place(t.condition), t.seed)
        )
        self.seeds = sorted({*study.seeds, *(record.seed for record in self.records)})
        measured = {name for trial in chosen for name in trial.metrics}
        self.metrics = shown_metrics(measured, study.metrics) or [study.select]

        distinct = dict.fromkeys(frozen(trial.condition) for trial in chosen)
        full = [one for one in distinct if not any(one < other for other in distinct)]
        self.conditions = sorted(full, key=lambda condition: self._place(dict(condition)))
        self.trials = {condition: self._under(condition) for condition in self.conditions}
        self.outcomes = {
            condition: {metric: self._outcomes(trials, metric) for metric in self.metrics}
            for condition, trials in self.trials.items()
        }
        self.warnings = self._warnings(picks)

    def label(self, name: str) -> str:
        """The display name of a method or a condition's key."""
        return self.study.labels.get(name, name)

    def metric_label(self, metric: str) -> str:
        return self.study.labels.get(metric) or metric_label(metric)

    def value_label(self, value: Any) -> str:
        return self.label(setting_text(value))

    def condition_label(self, condition: Frozen, keys: Sequence[str] | None = None) -> str:
        values = dict(condition)
        return ", ".join(
            f"{self.label(key)}: {self.value_label(values[key])}"
            for key in (self.keys if keys is None else keys)
            if key in values
        )

    def _under(self, condition: Frozen) -> dict[str, list[Record]]:
        trials = (trial for trial in self.chosen if frozen(trial.condition) <= condition)
        return group(trials, lambda trial: trial.method)

    def _place(self, condition: dict[str, Any]) -> list[tuple[int, float]]:
        """Sorts numbers by size, and other values as they were first seen."""
        values = dict(frozen(condition))
        return [
            (0, values[key]) if is_number(values.get(key)) else (1, levels.index(values.get(key)))
            for key, levels in self._levels.items()
        ]

    def _outcomes(self, trials: dict[str, list[Record]], metric: str) -> dict[str, Outcome]:
        scores = {
            method: {t.seed: value for t in same if (value := score(t, metric)) is not None}
            for method, same in trials.items()
        }
        scores = {method: values for method, values in scores.items() if values}
        costs = {
            method: fmean(cost(metric, value) for value in values.values())
            for method, values in scores.items()
            if method not in self.study.references
        }
        baselines = [method for method in costs if method not in self.study.ours]
        contrasts = {}
        if baselines:
            baseline = min(baselines, key=costs.__getitem__)
            tested = [method for method in self.study.ours or costs if method in costs]
            contrasts = _contrasts(scores, metric, tested, baseline)
        lowest = min(costs.values()) if len(costs) > 1 else None
        return {
            method: Outcome(
                *mean_and_error(values.values()),
                best=method in costs and costs[method] == lowest,
                contrast=contrasts.get(method),
            )
            for method, values in scores.items()
        }

    def _warnings(self, picks: dict[tuple[str, Frozen, int], Record | None]) -> list[str]:
        study = self.study
        warnings = [failures_sentence(self.records, study.select)]
        planned = 0
        for trials in group(self.records, lambda r: (r.method, frozen(r.condition))).values():
            planned += len({frozen(trial.settings) for trial in trials}) * len(self.seeds)
        done = {(r.method, frozen(r.condition), r.seed, frozen(r.settings)) for r in self.records}
        if (planned := study.trials or planned) > len(done):
            warnings.append(
                f"{planned - len(done):,} of {planned:,} jobs are missing. "
                "Run the sweep again in its folder to add them."
            )

        expected = dict.fromkeys([*study.methods, *(record.method for record in self.records)])
        absent = [m for m in expected if m not in self.methods and m not in study.skipped]
        warnings.append(_listing("No results for", absent))
        gaps = []
        for condition, trials_of in self.trials.items():
            where = f" at {describe(dict(condition), self.keys)}" if condition else ""
            for method in self.methods:
                have = {t.seed for t in trials_of.get(method, []) if self._is_scored(t)}
                if lacking := [str(seed) for seed in self.seeds if seed not in have]:
                    seeds = "seeds " if len(lacking) > 1 else "seed "
                    gaps.append(f"{method}{where} ({seeds}{', '.join(lacking)})")
        warnings.append(_listing("Means leave out seeds that have no result:", gaps))
        unchosen = dict.fromkeys(
            unit[0]
            for unit, trials in self.units.items()
            if picks[unit] is None and any(failure(t, study.select) is None for t in trials)
        )
        warnings.append(_listing(f"No {study.select} to choose settings by:", list(unchosen)))
        unmatched = [name for name in study.metrics if not fnmatch.filter(self.metrics, name)]
        warnings.append(_listing("study.metrics names what was not measured:", unmatched))
        return [warning for warning in warnings if warning]

    def _is_scored(self, trial: Record) -> bool:
        return any(score(trial, metric) is not None for metric in self.metrics)


def _listing(start: str, items: list[str]) -> str:
    more = f"; and {len(items) - _LISTED} more" if len(items) > _LISTED else ""
    return f"{start} {'; '.join(items[:_LISTED])}{more}." if items else ""


def _check_protocol(records: Sequence[Record]) -> None:
    protocols = {frozen(record.protocol): record.protocol for record in records}
    if differing := varied(protocols.values()):
        keys = [
            f"{key} ({', '.join(map(setting_text, values[:3]))}{', ...' * (len(values) > 3)})"
            for key, values in differing.items()
        ]
        raise DefcvrError(
            f"These jobs cannot share a table, because their protocols differ in {'; '.join(keys)}."
            " Run each protocol in its own folder, or vary the key as a condition of a study."
        )


def _contrasts(
    scores: dict[str, dict[int, float]], metric: str, tested: list[str], baseline: str
) -> dict[str, Contrast]:
    """The tests that can be made against `baseline`, corrected as one family."""
    found = {}
    for method in tested:
        pairs = [
            (value, scores[baseline][seed])
            for seed, value in scores[method].items()
            if seed in scores[baseline]
        ]
        excess = [cost(metric, ours) - cost(metric, theirs) for ours, theirs in pairs]
        if (p_value := paired_p_value(excess)) is not None:
            difference = fmean(ours - theirs for ours, theirs in pairs)
            found[method] = (len(pairs), difference, fmean(excess) < 0, p_value)
    adjusted = holm([test[-1] for test in found.values()])
    return {
        method: Contrast(baseline, *test, corrected)
        for (method, test), corrected in zip(found.items(), adjusted, strict=True)
    }
