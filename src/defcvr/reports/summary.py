"""The table that ends a sweep."""

from collections.abc import Sequence
from typing import Any

from defcvr.reports.escape import one_line
from defcvr.reports.records import Record
from defcvr.reports.scores import cost, shown_metrics
from defcvr.reports.significance import mean_and_error
from defcvr.reports.tables import Estimate, ReportTable
from defcvr.reports.trials import (
    describe,
    edge,
    failure,
    failures_sentence,
    frozen,
    group,
    numeric_grid,
    score,
    setting_text,
    varied,
)

_TEST_COLUMNS = 2


def summarise_sweep(records: Sequence[Record], select: str = "val/log_loss") -> str:
    """Each method's best settings by mean validation score over seeds, per protocol."""
    blocks = group(records, lambda record: frozen(record.protocol | record.condition))
    differing = varied(block[0].protocol | block[0].condition for block in blocks.values())
    parts = [
        _block(block, select, describe(block[0].protocol | block[0].condition, differing))
        for block in blocks.values()
    ]
    parts.append(one_line(failures_sentence(records, select)))
    return "\n\n".join(filter(None, parts)) or "The sweep has no jobs."


def _block(records: list[Record], select: str, heading: str) -> str:
    methods = group(records, lambda record: record.method)
    names = dict.fromkeys(
        name for trials in methods.values() for name in varied(trial.settings for trial in trials)
    )
    best, remarks = {}, []
    for method, trials in methods.items():
        usable = [trial for trial in trials if failure(trial, select) is None]
        if winners := _best(usable, select):
            best[method] = winners
            remarks.append(_edge_sentence(winners[0], trials))
        elif usable:
            remarks.append(f"{method}: there is no {select} to choose settings by.")

    lines = [one_line(remark) for remark in remarks if remark]
    if best:
        measured = {name for trials in best.values() for trial in trials for name in trial.metrics}
        metrics = [select] * (select in measured) + shown_metrics(measured)[:_TEST_COLUMNS]
        rows: list[list[Any]] = [
            [
                method,
                *(setting_text(trials[0].settings.get(name, "")) for name in names),
                len(trials),
                *(_estimate(trials, metric) for metric in metrics),
            ]
            for method, trials in best.items()
        ]
        caption = f"Best settings by mean {select}" + (f" ({heading})" if heading else "")
        formats = dict.fromkeys(metrics, ".4f")
        table = ReportTable(["method", *names, "seeds", *metrics], rows, caption, formats=formats)
        lines.insert(0, table.text())
    return "\n".join(lines)


def _best(trials: list[Record], select: str) -> list[Record]:
    """A trial per seed with the best settings; none if the scores cannot tell."""
    scored = [trial for trial in trials if select in trial.metrics]
    candidates = [
        list({trial.seed: trial for trial in same}.values())
        for same in group(scored or trials, lambda trial: frozen(trial.settings)).values()
    ]
    if not scored:
        return candidates[0] if len(candidates) == 1 else []
    # A mean over fewer seeds is not comparable: settings may have failed on just the hard ones.
    return min(
        candidates,
        key=lambda same: (-len(same), sum(cost(select, trial.metrics[select]) for trial in same)),
    )


def _estimate(trials: list[Record], metric: str) -> Estimate | None:
    values = [value for trial in trials if (value := score(trial, metric)) is not None]
    return Estimate(*mean_and_error(values)) if len(values) == len(trials) else None


def _edge_sentence(best: Record, trials: list[Record]) -> str:
    edges = [
        f"{describe(best.settings, [name])} is the {side} tried"
        for name, values in numeric_grid(trials).items()
        if (side := edge(best.settings.get(name), values))
    ]
    if not edges:
        return ""
    return f"{best.method}: the best lies on the grid's edge ({'; '.join(edges)}). Try beyond it."
