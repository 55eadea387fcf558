"""The tables of a comparison."""

import math
from collections import Counter
from statistics import median
from typing import Any

from defcvr.reports.comparison import LEVEL, Comparison, Outcome
from defcvr.reports.scores import is_ratio
from defcvr.reports.tables import Estimate, ReportTable
from defcvr.reports.trials import edge, frozen, group, numeric_grid, setting_text

_BETTER, _WORSE = "†", "‡"
_WIDEST = 6


def results_table(comparison: Comparison) -> ReportTable:
    """A row per chosen trial, with all its metrics and settings, under their own names."""
    chosen = comparison.chosen
    measured = dict.fromkeys(name for trial in chosen for name in trial.metrics)
    metrics = sorted(measured, key=lambda name: not name.startswith("test/"))
    settings = dict.fromkeys(name for trial in chosen for name in trial.settings)
    columns = list(dict.fromkeys(["method", "seed", *comparison.keys, *metrics, *settings]))
    rows = [
        {**trial.settings, **trial.metrics, **trial.condition}
        | {"method": trial.method, "seed": trial.seed}
        for trial in chosen
    ]
    return ReportTable(columns, [[row.get(name) for name in columns] for row in rows])


def score_tables(comparison: Comparison) -> list[ReportTable]:
    """Methods by metrics; or, with several conditions, methods by conditions for each metric."""
    if len(comparison.conditions) == 1:
        return [_by_metric(comparison)]
    return [_by_condition(comparison, metric) for metric in comparison.metrics]


def _by_metric(comparison: Comparison) -> ReportTable:
    [(condition, outcomes)] = comparison.outcomes.items()
    study, methods = comparison.study, comparison.methods
    columns: dict[str, list[Any]] = {"Method": [comparison.label(method) for method in methods]}
    formats, source = {}, ""
    for metric in comparison.metrics:
        name = comparison.metric_label(metric)
        columns[name] = [_cell(outcomes[metric].get(method)) for method in methods]
        formats[name] = _format(comparison, metric)
        published = [study.published.get(method, {}).get(metric) for method in methods]
        if any(figure is not None for figure in published):
            columns[f"{name} (paper)"], formats[f"{name} (paper)"] = published, ".3f"
            source = study.published_source and f"Paper: {study.published_source.rstrip('.')}."
    caption = f"{comparison.condition_label(condition)}. " if condition else ""
    return ReportTable(
        list(columns),
        list(zip(*columns.values(), strict=True)),
        caption + _caption(comparison),
        " ".join(filter(None, [_note(comparison, comparison.metrics), source])),
        formats,
        _reference_break(comparison),
    )


def _by_condition(comparison: Comparison, metric: str) -> ReportTable:
    keys, conditions = comparison.keys, comparison.conditions
    methods = [comparison.label(method) for method in comparison.methods]
    values = [
        [comparison.value_label(dict(one).get(key, "")) for key in keys] for one in conditions
    ]
    cells = [
        [_cell(comparison.outcomes[condition][metric].get(method)) for method in comparison.methods]
        for condition in conditions
    ]
    title = comparison.metric_label(metric)
    if len(keys) == 1 and len(conditions) <= max(_WIDEST, len(methods)):
        title += f" by {comparison.label(keys[0])}"
        columns = ["Method", *(value for [value] in values)]
        rows = list(zip(methods, *cells, strict=True))
        breaks = _reference_break(comparison)
    else:
        columns = [*map(comparison.label, keys), *methods]
        rows = [(*start, *rest) for start, rest in zip(values, cells, strict=True)]
        changes = [at for at in range(1, len(values)) if values[at][0] != values[at - 1][0]]
        breaks = changes if len(keys) > 1 else []
    formats = dict.fromkeys(columns, _format(comparison, metric))
    caption = f"{title}. {_caption(comparison)}"
    return ReportTable(columns, rows, caption, _note(comparison, [metric]), formats, breaks)


def _cell(outcome: Outcome | None) -> Estimate | None:
    if outcome is None:
        return None
    contrast, mark = outcome.contrast, ""
    if contrast and contrast.significant:
        mark = _BETTER if contrast.better else _WORSE
    return Estimate(outcome.mean, outcome.error, mark=mark, bold=outcome.best)


def _outcomes(comparison: Comparison, metric: str) -> list[Outcome]:
    return [one for found in comparison.outcomes.values() for one in found[metric].values()]


def _format(comparison: Comparison, metric: str) -> str:
    """Enough decimals to show a typical standard error."""
    errors = [outcome.error for outcome in _outcomes(comparison, metric) if outcome.error]
    if not errors:
        return ".4f"
    return f".{min(max(math.ceil(-math.log10(median(errors))), 3), 5)}f"


def _reference_break(comparison: Comparison) -> list[int]:
    references = comparison.study.references
    return [at for at, method in enumerate(comparison.methods) if method in references][:1]


def _caption(comparison: Comparison) -> str:
    count = len({trial.seed for trial in comparison.chosen})
    return f"Mean ± standard error over {count} seeds." if count > 1 else "One seed, so no tests."


def _note(comparison: Comparison, metrics: list[str]) -> str:
    sentences = []
    if any(outcome.contrast for metric in metrics for outcome in _outcomes(comparison, metric)):
        marks = f"{_WORSE} Worse than the best method"
        if comparison.study.ours:
            ours = [comparison.label(m) for m in comparison.methods if m in comparison.study.ours]
            marks = (
                f"{_BETTER} Better, {_WORSE} worse than the best baseline, "
                f"tested for {', '.join(ours)}"
            )
        sentences.append(f"{marks} (paired t-test over seeds, Holm-corrected p < {LEVEL}).")
    if any(map(is_ratio, metrics)):
        sentences.append("Ratios are judged by each seed's distance from 1.")
    if references := [m for m in comparison.methods if m in comparison.study.references]:
        sentences.append(f"For reference only: {', '.join(map(comparison.label, references))}.")
    return " ".join(sentences)


def tests_table(comparison: Comparison) -> ReportTable:
    rows = [
        [
            method,
            *(dict(condition).get(key) for key in comparison.keys),
            metric,
            *(test.baseline, test.seeds, test.difference, test.p_value, test.adjusted),
        ]
        for condition, metrics in comparison.outcomes.items()
        for metric, outcomes in metrics.items()
        for method, outcome in outcomes.items()
        if (test := outcome.contrast)
    ]
    columns = ["metric", "baseline", "seeds", "difference", "p", "p_holm"]
    formats = {"difference": "+.4f", "p": ".2g", "p_holm": ".2g"}
    return ReportTable(["method", *comparison.keys, *columns], rows, formats=formats)


def intervals_table(comparison: Comparison) -> ReportTable:
    intervals = comparison.study.intervals
    keys = list(dict.fromkeys(key for row in intervals for key in row.condition))
    metrics = list(dict.fromkeys(row.metric for row in intervals))
    rows: list[list[Any]] = []
    breaks = []
    for block in group(intervals, lambda row: frozen(row.condition)).values():
        breaks.append(len(rows))
        values = [comparison.value_label(block[0].condition.get(key, "all")) for key in keys]
        for method, own in group(block, lambda row: row.method).items():
            cells = {r.metric: Estimate(r.value, interval=(r.lower, r.upper)) for r in own}
            rows.append([*values, comparison.label(method), *map(cells.get, metrics)])
    names = [comparison.metric_label(metric) for metric in metrics]
    return ReportTable(
        [*map(comparison.label, keys), "Method", *names],
        rows,
        comparison.study.intervals_caption,
        formats=dict.fromkeys(names, ".4f"),
        breaks=breaks,
    )


def published_table(comparison: Comparison) -> ReportTable:
    """The published figures that have no place beside ours in the table of scores."""
    study = comparison.study
    beside = len(comparison.conditions) == 1
    figures = {
        method: scores
        for method, scores in study.published.items()
        if not (beside and method in comparison.methods)
    }
    metrics = list(dict.fromkeys(metric for scores in figures.values() for metric in scores))
    return ReportTable(
        ["Method", *map(comparison.metric_label, metrics)],
        [[comparison.label(method), *map(own.get, metrics)] for method, own in figures.items()],
        "Published figures.",
        study.published_source,
    )


def tuning_table(comparison: Comparison) -> ReportTable:
    """For each method and tuned number: the usual choice, and how often it lay on an edge."""
    records = group(comparison.records, lambda record: record.method)
    cells: dict[str, dict[str, str]] = {}
    for method, chosen in group(comparison.chosen, lambda trial: trial.method).items():
        for name, values in numeric_grid(records[method]).items():
            picks = [trial.settings.get(name) for trial in chosen]
            sides = Counter(filter(None, (edge(pick, values) for pick in picks)))
            edges = ", ".join(f"{side} {count}/{len(picks)}" for side, count in sides.items())
            usual = setting_text(Counter(picks).most_common(1)[0][0])
            cells.setdefault(method, {})[name] = f"{usual} ({edges})" if edges else usual
    names = list(dict.fromkeys(name for own in cells.values() for name in own))
    return ReportTable(
        ["Method", *names],
        [[comparison.label(method), *map(own.get, names)] for method, own in cells.items()],
        "The value chosen most often, and how often the choice lay on the grid's edge.",
        "A method whose choice often lies on an edge may do better on a wider grid.",
    )


def protocol_table(comparison: Comparison) -> ReportTable:
    rows = [
        ["seeds", ", ".join(map(str, comparison.seeds))],
        ["jobs", f"{len(comparison.records):,}"],
        ["settings chosen by", comparison.study.select],
        *([name, setting_text(value)] for name, value in sorted(comparison.protocol.items())),
    ]
    return ReportTable(["Key", "Value"], rows, breaks=[3])
