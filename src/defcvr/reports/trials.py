"""Grouping trials, and choosing among them by their validation scores."""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from defcvr.reports.records import Record
from defcvr.reports.scores import cost
from defcvr.reports.tables import show

Key = TypeVar("Key", bound=Hashable)
Item = TypeVar("Item")
Frozen = frozenset[tuple[str, Any]]


def group(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups: dict[Key, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def frozen(values: Mapping[str, Any]) -> Frozen:
    """Settings as a key to group by."""
    return frozenset((name, _hashable(value)) for name, value in values.items())


def _hashable(value: Any) -> Any:
    return str(value) if isinstance(value, list | dict) or value != value else value


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def varied(mappings: Iterable[Mapping[str, Any]]) -> dict[str, list[Any]]:
    """The values of each key that has several, numbers ascending. An absent key counts as None."""
    mappings = list(mappings)
    names = dict.fromkeys(name for mapping in mappings for name in mapping)
    found = {
        name: list(dict.fromkeys(_hashable(mapping.get(name)) for mapping in mappings))
        for name in names
    }
    return {
        name: sorted(values) if all(map(is_number, values)) else values
        for name, values in found.items()
        if len(values) > 1
    }


def setting_text(value: Any) -> str:
    """A setting as it would be typed."""
    return "null" if value is None else show(value, "d" if isinstance(value, int) else ".8g")


def describe(values: Mapping[str, Any], names: Iterable[str] | None = None) -> str:
    names = values if names is None else names
    return ", ".join(f"{name}={setting_text(values.get(name))}" for name in names)


def score(record: Record, metric: str) -> float | None:
    """The metric's value, unless it is absent or not finite."""
    value = record.metrics.get(metric)
    return value if value is not None and math.isfinite(value) else None


def failure(record: Record, select: str) -> str | None:
    """Why the trial cannot be used, if so."""
    if record.error is None and select in record.metrics and score(record, select) is None:
        return f"{select} is not finite."
    return record.error


def choose(trials: Sequence[Record], select: str) -> Record | None:
    """The trial with the best validation score. Without scores, the only settings tried."""
    usable = [trial for trial in trials if failure(trial, select) is None]
    if scored := [trial for trial in usable if select in trial.metrics]:
        # Of trials that tie, only one may have been scored on the test rows.
        return min(
            scored, key=lambda trial: (cost(select, trial.metrics[select]), -len(trial.metrics))
        )
    return usable[0] if len({frozen(trial.settings) for trial in usable}) == 1 else None


def numeric_grid(trials: Iterable[Record]) -> dict[str, list[float]]:
    """The ascending values of each numeric setting that varies among the trials."""
    grid = varied(trial.settings for trial in trials)
    numbers = {name: sorted(filter(is_number, values)) for name, values in grid.items()}
    return {name: values for name, values in numbers.items() if len(values) > 1}


def edge(value: Any, values: Sequence[float]) -> str | None:
    """`lowest` or `highest`, if the grid could be extended beyond `value`; 0 is as low as any."""
    return "highest" if value == values[-1] else "lowest" if value == values[0] != 0 else None


def failures_sentence(records: Sequence[Record], select: str) -> str:
    failed = [record for record in records if failure(record, select) is not None]
    if not failed:
        return ""
    first = failed[0]
    names = varied(record.settings for record in records if record.method == first.method)
    where = describe({"method": first.method, "seed": first.seed} | first.condition)
    where += f", {describe(first.settings, names)}" if names else ""
    reason = (failure(first, select) or "").partition("\n")[0]
    return f"{len(failed):,} of {len(records):,} jobs failed. The first ({where}): {reason}"
