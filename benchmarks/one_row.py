"""The time to score one raw row, beside CatBoost's."""

import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from catboost import CatBoostClassifier

import defcvr
from defcvr.reports.tables import ReportTable

_CLICKS, _SCORED, _ROUNDS = 60_000, 1000, 7
_SHAPES = {
    "narrow": ([40, 5], 1),
    "wide": ([2000, 300, 1000, 10, 300, 20, 500, 100, 200], 8),
    "very wide": ([2000, 300, *[20] * 28], 30),
}
"""The sizes of the categorical columns, and the count of numeric ones."""
_PEER_TREES = 100
"""Fewer than CatBoost's usual 1,000, and fewer trees are faster."""


def _log(sizes: Sequence[int], numbers: int, interacts: bool) -> pd.DataFrame:
    """If it `interacts`, the rate depends on a match of two ids, on steps, and on the hour."""
    random = np.random.default_rng(0)
    ids = [random.zipf(1.2, _CLICKS) % size for size in sizes]
    values = random.lognormal(size=(numbers, _CLICKS)).round(2)
    days = random.uniform(0, 60, _CLICKS)
    logit = (
        sum(random.normal(0, 0.3, size)[own] for size, own in zip(sizes, ids, strict=True)) - 1.5
    )
    if interacts:
        logit += 1.0 * (ids[0] % 2 == ids[1] % 2) + 0.5 * np.sin(2 * np.pi * days)
        logit += 1.5 * ((values[0] > 1) == (ids[0] % 3 == 0)) * (values[-1] < 2) - 1
    bought = days + random.exponential(2, _CLICKS)
    bought[(random.logistic(size=_CLICKS) > logit) | (bought > 60)] = np.nan
    start = pd.Timestamp("2024-01-01")
    times = {"click_time": days, "conversion_time": bought}
    return pd.DataFrame(
        {f"id{at}": np.char.add("v", own.astype(str)) for at, own in enumerate(ids)}
        | {f"x{at}": own for at, own in enumerate(values)}
        | {name: (start + pd.to_timedelta(own, "D")).round("s") for name, own in times.items()}
    )


def _microseconds(calls: Sequence[tuple[Callable[[Any], Any], Sequence[Any]]]) -> list[float]:
    """For each function and its rows, the median round's time per row. They take turns."""
    rounds = np.empty((_ROUNDS, len(calls)))
    for times in rounds:
        for at, (function, rows) in enumerate(calls):
            start = time.process_time()
            for row in rows:
                function(row)
            times[at] = (time.process_time() - start) / len(rows)
    return (1e6 * np.median(rounds, 0)).tolist()


def _compared(sizes: Sequence[int], numbers: int, interacts: bool) -> list[Any]:
    log = _log(sizes, numbers, interacts)
    categorical, numeric = (list(log.filter(regex=f"^{start}")) for start in ("id", "x"))
    ours = defcvr.CVRModel(categorical=categorical, numeric=numeric, window="14d").fit(log)
    peer = CatBoostClassifier(_PEER_TREES, verbose=False, allow_writing_files=False)
    features = log[categorical + numeric]
    peer.fit(features.head(10_000), log["conversion_time"].head(10_000).notna(), categorical)

    times = log["click_time"].dt.strftime("%Y-%m-%dT%H:%M:%S")
    dicts = features.assign(click_time=times).tail(_SCORED).to_dict("records")
    lists = features.tail(_SCORED).to_numpy().tolist()
    np.testing.assert_allclose(list(map(ours.predict_one, dicts)), ours.predict(log.tail(_SCORED)))
    own, horizon, theirs = _microseconds(
        [
            (ours.predict_one, dicts),
            (lambda row: ours.predict_one(row, "7d"), dicts),
            (lambda row: peer.predict_proba(row, thread_count=1), lists),
        ]
    )
    members = ours.model_.members
    parts = {
        "embeddings": any(member.kind == "factors" for member in members),
        f"{(trees := sum(len(getattr(member, 'trees', ())) for member in members))} trees": trees,
        "click time": ours.model_.reads_click_time,
    }
    model = ", ".join(["biases", *(name for name in parts if parts[name])])
    return [features.shape[1], model, own, theirs, own / theirs, horizon]


def one_row(scratch: Path) -> Iterator[ReportTable]:
    formats = {"predict_one": ".1f", "CatBoost": ".1f", "ratio": ".2f", "with a horizon": ".1f"}
    yield ReportTable(
        ["log", "columns", "what auto chose", *formats],
        [
            [name, *_compared(*shape, interacts)]
            for name, shape in _SHAPES.items()
            for interacts in (False, True)
        ],
        f"CPU microseconds for one raw row, on synthetic logs. CatBoost has {_PEER_TREES} trees, "
        "one thread, and a list in place of a dict",
        formats=formats,
    )
