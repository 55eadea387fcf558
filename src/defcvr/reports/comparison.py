"""The numbers behind a report: each seed's chosen trial, the scores, and what is missing."""

import fnmatch
from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

import polars as pl

from defcvr.errors import DefcvrError
from defcvr.reports.metric_names import cost, metric_label, shown_metrics
from defcvr.reports.records import Record, Study
from defcvr.reports.significance import compare_methods
from defcvr.reports.tables import is_number, keys_of
from defcvr.reports.trials import (
    best_trials,
    describe,
    failure,
    failures_sentence,
    frozen,
    group_by,
    score,
    setting_text,
    varied,
)

_KEY = pl.Schema({"condition": int, "metric": str, "method": str})
_SCORES = pl.Schema(_KEY | {"seed": pl.Int128, "value": float, "cost": float})
_LISTED = 4
"""How many items a warning names."""


class Comparison:
    """Methods compared under one protocol.

    Attributes:
        searches: The trials of each method, condition and seed, with the one that validation chose.
        chosen: Those choices, in the order of the report.
        methods: Those with results, in the study's order, references last.
        keys: What the conditions vary.
        conditions: A method without one of their keys stands under all values of that key.
        scores: A row per `condition` (its place in `conditions`), `metric`, `method` and `seed`,
            with the `value` and its `cost`, for which lower is better.
        outcomes: A row per condition, metric and method, in that order; see `compare_methods`.
            Its figures are null where a method has no score.
    """

    def __init__(self, records: Sequence[Record], study: Study) -> None:
        self.study = study
        self.records = [record for record in records if record.method not in study.skipped]
        usable = [record for record in self.records if failure(record, study.select) is None]
        _check_protocol(usable)
        searches = group_by(self.records, lambda r: (r.method, frozen(r.condition), r.seed))
        self.searches = [(each, best_trials(each, study.select)) for each in searches.values()]
        chosen = [trial for _, best in self.searches for trial in best]
        if not chosen:
            reason = f"No job has a {study.select} to choose settings by; keep validation rows."
            reason = reason if usable else failures_sentence(records, study.select)
            raise DefcvrError(f"There is nothing to report. {reason}")

        self.protocol = chosen[0].protocol
        present = [trial.method for trial in chosen]
        ordered = [method for method in keys_of([study.methods, present]) if method in present]
        self.methods = sorted(ordered, key=lambda method: method in study.references)
        self.seeds = sorted({*study.seeds, *(record.seed for record in self.records)})
        measured = keys_of(trial.metrics for trial in chosen)
        self.metrics = shown_metrics(measured, study.metrics) or [study.select]

        self.keys = keys_of(trial.condition for trial in chosen)
        self._levels = varied([trial.condition for trial in chosen])
        distinct = dict.fromkeys(frozen(trial.condition) for trial in chosen)
        complete = [dict(one) for one in distinct if not any(one < other for other in distinct)]
        self.conditions = sorted(complete, key=self._order)
        self.chosen = sorted(
            chosen, key=lambda t: (self.methods.index(t.method), self._order(t.condition), t.seed)
        )

        self.scores = self._scores()
        cells = product(range(len(self.conditions)), self.metrics, self.methods)
        self.outcomes = pl.DataFrame(list(cells), _KEY, orient="row").join(
            compare_methods(self.scores, study), _KEY.names(), "left", maintain_order="left"
        )

    def label(self, name: str) -> str:
        """The display name of a method or a condition's key."""
        return self.study.labels.get(name, name)

    def metric_label(self, metric: str) -> str:
        return self.study.labels.get(metric) or metric_label(metric)

    def value_label(self, value: Any) -> str:
        return self.label(setting_text(value))

    def condition_label(self, condition: Mapping[str, Any]) -> str:
        keys = [key for key in self.keys if key in condition]
        return ", ".join(f"{self.label(key)}: {self.value_label(condition[key])}" for key in keys)

    def chosen_under(self, condition: Mapping[str, Any]) -> list[Record]:
        whole = frozen(condition)
        return [trial for trial in self.chosen if frozen(trial.condition) <= whole]

    def _order(self, condition: Mapping[str, Any]) -> list[tuple[int, float]]:
        """Sorts numbers by size, and after them other values as they were first seen."""
        values = dict(frozen(condition))
        return [
            (0, values[key]) if is_number(values.get(key)) else (1, levels.index(values.get(key)))
            for key, levels in self._levels.items()
        ]

    def _scores(self) -> pl.DataFrame:
        rows = []
        for place, condition in enumerate(self.conditions):
            for trial, metric in product(self.chosen_under(condition), self.metrics):
                if (value := score(trial, metric)) is not None:
                    rows.append(
                        (place, metric, trial.method, trial.seed, value, cost(metric, value))
                    )
        return pl.DataFrame(rows, _SCORES, orient="row")

    def warnings(self) -> list[str]:
        """What failed or is missing."""
        study = self.study
        expected = keys_of([study.methods, (record.method for record in self.records)])
        absent = [m for m in expected if m not in self.methods and m not in study.skipped]
        undecided = dict.fromkeys(
            trials[0].method
            for trials, best in self.searches
            if not best and any(failure(trial, study.select) is None for trial in trials)
        )
        unmeasured = [name for name in study.metrics if not fnmatch.filter(self.metrics, name)]
        warnings = [
            failures_sentence(self.records, study.select),
            self._missing_jobs(),
            _listing("No results for", absent),
            _listing("Means leave out seeds that have no result:", self._missing_seeds()),
            _listing(f"No {study.select} to choose settings by:", list(undecided)),
            _listing("study.metrics names what was not measured:", unmeasured),
        ]
        return list(filter(None, warnings))

    def _missing_jobs(self) -> str:
        """A sweep stores no plan, so each of its settings is expected on every seed."""
        grid = group_by(self.records, lambda r: (r.method, frozen(r.condition), frozen(r.settings)))
        planned = self.study.trials or len(grid) * len(self.seeds)
        done = sum(len({trial.seed for trial in trials}) for trials in grid.values())
        if done >= planned:
            return ""
        return (
            f"{planned - done:,} of {planned:,} jobs are missing. "
            "Run the sweep again in its folder to add them."
        )

    def _missing_seeds(self) -> list[str]:
        scored = set(self.scores.select("condition", "method", "seed").rows())
        gaps = []
        for (place, condition), method in product(enumerate(self.conditions), self.methods):
            if lacking := [str(s) for s in self.seeds if (place, method, s) not in scored]:
                where = f" at {describe(condition, self.keys)}" if condition else ""
                seeds = "seeds" if len(lacking) > 1 else "seed"
                gaps.append(f"{method}{where} ({seeds} {', '.join(lacking)})")
        return gaps


def _listing(start: str, items: list[str]) -> str:
    more = f"; and {len(items) - _LISTED} more" if len(items) > _LISTED else ""
    return f"{start} {'; '.join(items[:_LISTED])}{more}." if items else ""


def _check_protocol(records: Sequence[Record]) -> None:
    keys = []
    for key, values in varied([record.protocol for record in records]).items():
        more = ", ..." if len(values) > 3 else ""
        keys.append(f"{key} ({', '.join(map(setting_text, values[:3]))}{more})")
    if keys:
        raise DefcvrError(
            f"These jobs cannot share a table, because their protocols differ in {'; '.join(keys)}."
            " Run each protocol in its own folder, or vary the key as a condition of a study."
        )
