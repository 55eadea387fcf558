"""The table that ends a sweep."""

from collections.abc import Sequence

from defcvr.reports.metric_names import shown_metrics
from defcvr.reports.records import Record, Scalar
from defcvr.reports.tables import Estimate, ReportTable, keys_of
from defcvr.reports.trials import (
    best_trials,
    describe,
    failure,
    failures_sentence,
    frozen,
    grid_edge,
    group_by,
    numeric_grid,
    score,
    setting_text,
    tuned_settings,
    varied,
)
from defcvr.terminal import one_line

_TEST_COLUMNS = 2
"""With the settings, more would not fit a terminal."""


def summarise_sweep(records: Sequence[Record], select: str = "val/log_loss") -> str:
    """Each method's best settings by mean validation score over seeds, per protocol."""
    blocks = group_by(records, lambda record: frozen(_protocol(record))).values()
    differing = varied([_protocol(block[0]) for block in blocks])
    parts = [_block(block, select, describe(_protocol(block[0]), differing)) for block in blocks]
    parts.append(one_line(failures_sentence(records, select)))
    return "\n\n".join(filter(None, parts)) or "The sweep has no jobs."


def _protocol(record: Record) -> dict[str, Scalar]:
    return record.protocol | record.condition


def _block(records: list[Record], select: str, heading: str) -> str:
    """One protocol's table, and the remarks below it."""
    methods = group_by(records, lambda record: record.method)
    best, remarks = {}, []
    for method, trials in methods.items():
        if winners := best_trials(trials, select):
            best[method] = winners
            remarks.append(_edge_sentence(winners[0], trials))
        elif any(failure(trial, select) is None for trial in trials):
            remarks.append(f"{method}: there is no {select} to choose settings by.")

    tuned = keys_of(tuned_settings(trials) for trials in methods.values())
    measured = keys_of(trial.metrics for trials in best.values() for trial in trials)
    metrics = [select] if select in measured else []
    metrics += shown_metrics(measured)[:_TEST_COLUMNS]
    rows = []
    for method, trials in best.items():
        settings = [setting_text(trials[0].settings.get(name, "")) for name in tuned]
        rows.append([method, *settings, len(trials), *(_mean(trials, name) for name in metrics)])
    caption = f"Best settings by mean {select}" + (f" ({heading})" if heading else "")
    formats = dict.fromkeys(metrics, ".4f")
    table = ReportTable(["method", *tuned, "seeds", *metrics], rows, caption, formats=formats)
    return "\n".join(filter(None, [table.text() if rows else "", *map(one_line, remarks)]))


def _mean(trials: list[Record], metric: str) -> Estimate | None:
    values = [value for trial in trials if (value := score(trial, metric)) is not None]
    return Estimate.mean_of(values) if len(values) == len(trials) else None


def _edge_sentence(best: Record, trials: list[Record]) -> str:
    edges = [
        f"{describe(best.settings, [name])} is the {side} tried"
        for name, values in numeric_grid(trials).items()
        if (side := grid_edge(best.settings.get(name), values))
    ]
    if not edges:
        return ""
    return f"{best.method}: the best lies on the grid's edge ({'; '.join(edges)}). Try beyond it."
