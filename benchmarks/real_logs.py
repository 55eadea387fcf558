"""defcvr against LightGBM and CatBoost on real logs, each replayed at several cut-offs.

$DEFCVR_DATA/logs holds a Parquet file for each log, with `start` and `converted_at`, and
`index.json`, which gives each one's `categorical`, `numeric`, `window`, `cutoffs` and
`test_period`. The log of repeat purchases has a table of its own.
"""

import json
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pandas as pd

import defcvr
from benchmarks.boosting import LIBRARIES, TRAINING_ROWS, Predict, Settings, length
from benchmarks.inputs import repeat_purchases
from benchmarks.timing import timed
from defcvr.errors import NotApplicableError
from defcvr.metrics.scores import log_losses, normalized_log_loss
from defcvr.reports.tables import ReportTable
from defcvr.system.files import data_folder

_OURS = ("auto", "logreg_dfm", "lightgbm")
_METHODS = (*_OURS, *(f"{library}, {rows}" for library in LIBRARIES for rows in TRAINING_ROWS))
_PURCHASES = "repeat_purchases"
_PURCHASE_CUTOFFS = ("2017-08-15", "2017-09-07", "2017-10-01", "2017-10-18")
PUBLISHERS = {
    "stack_travel": "Stack Exchange",
    "oulad": "Kuzilek et al. (2017)",
    "hotel_cancellations": "Antonio, de Almeida and Nunes (2019)",
    "traffic_fines": "de Leoni and Mannhardt",
    "retail_rebuy": "Chen, UCI Online Retail",
    _PURCHASES: "The Complete Journey (84.51)",
}


@dataclass(frozen=True)
class RealLog:
    path: Path
    settings: Settings
    cutoffs: Sequence[str]
    test_period: str

    def cut(self, cutoff: str) -> tuple[pd.DataFrame, pd.DataFrame, np.ndarray]:
        """The log as known at the cut-off; the next clicks' features; and their final labels."""
        log, settings = pd.read_parquet(self.path), self.settings
        click, conversion = settings["click_time"], settings["conversion_time"]
        features = settings["categorical"] + settings["numeric"]
        known = log.loc[log[click] < cutoff, [click, *features, conversion]]
        known[conversion] = known[conversion].where(known[conversion] < cutoff)
        end = pd.Timestamp(cutoff) + length(self.test_period)
        later = log[log[click].between(cutoff, end, "left")]
        label = later[conversion] - later[click] <= length(settings["window"])
        return known, later[features], label.to_numpy()


def indexed_logs() -> dict[str, RealLog]:
    folder, logs = data_folder("logs"), {}
    for name, about in json.loads((folder / "index.json").read_text()).items():
        settings = {key: about[key] for key in ("categorical", "numeric", "window")}
        settings |= {"click_time": "start", "conversion_time": "converted_at"}
        path = folder / f"{name}.parquet"
        logs[name] = RealLog(path, settings, about["cutoffs"], about["test_period"])
    return logs


def _purchases() -> RealLog:
    source = repeat_purchases()
    settings = {key: getattr(source, key) for key in ("click_time", "conversion_time", "window")}
    settings |= {"categorical": list(source.categorical), "numeric": list(source.numeric)}
    return RealLog(Path(source.path), settings, _PURCHASE_CUTOFFS, "14d")


def replays(
    scratch: Path,
    methods: Sequence[str] = ("*",),
    logs: Sequence[str] = ("*",),
    cutoffs: Sequence[str] = (),
) -> Iterator[ReportTable]:
    """`methods` and `logs` are names or patterns; `cutoffs` take the place of each log's own."""
    every_log = indexed_logs() | {_PURCHASES: _purchases()}
    methods, logs, missing = _matching(_METHODS, methods), _matching(list(every_log), logs), ""
    if not find_spec("catboost") and any(name.startswith("CatBoost") for name in methods):
        methods = [name for name in methods if not name.startswith("CatBoost")]
        missing = " CatBoost is not installed, so its rows are left out."
    if not methods:
        raise SystemExit(missing.strip())
    for table, names in (
        (_skill_table, [name for name in logs if name != _PURCHASES]),
        (_loss_table, [name for name in logs if name == _PURCHASES]),
    ):
        scores = [
            {"log": name, "cutoff": cutoff, "method": method}
            | _scores(method, name, every_log[name], cutoff)
            for name in names
            for cutoff in cutoffs or every_log[name].cutoffs
            for method in methods
        ]
        if scores:
            shown = table(pd.DataFrame(scores))
            yield replace(shown, note=f"{shown.note}{missing} {_credits(names)}")


def _matching(names: Sequence[str], patterns: Sequence[str]) -> list[str]:
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in names):
            raise SystemExit(f"'{pattern}' matches none of: {'; '.join(names)}.")
    return [name for name in names if any(fnmatchcase(name, pattern) for pattern in patterns)]


def _credits(names: Sequence[str]) -> str:
    return f"Data: {'; '.join(f'{n} from {PUBLISHERS[n]}' for n in names if n in PUBLISHERS)}."


def fit_method(method: str, known: pd.DataFrame, settings: Settings) -> Predict:
    if method in _OURS:
        return defcvr.CVRModel(method, **settings).fit(known).predict
    library, rows = method.split(", ")
    return LIBRARIES[library](TRAINING_ROWS[rows](known, settings), settings)


def _scores(method: str, name: str, log: RealLog, cutoff: str) -> dict[str, float]:
    """They are NaN where the method does not apply, and so is any mean that they enter."""
    known, later, label = log.cut(cutoff)
    try:
        seconds, predict = timed(
            partial(fit_method, method, known, log.settings | {"as_of": cutoff})
        )
    except NotApplicableError as refusal:
        print(f"{name} at {cutoff}, {method}: {refusal}", file=sys.stderr)
        return dict.fromkeys(("loss", "skill", "ratio", "seconds"), np.nan)
    cvr = predict(later)
    loss, ratio = log_losses(cvr, label).mean(), cvr.mean() / label.mean()
    skill = normalized_log_loss(loss, log_losses(label.mean(), label).mean())
    print(f"{name} at {cutoff}, {method}: skill {skill:.2f}, ratio {ratio:.2f}", file=sys.stderr)
    return {"loss": loss, "skill": skill, "ratio": ratio, "seconds": seconds}


def _skill_table(scores: pd.DataFrame) -> ReportTable:
    logs, rows = list(scores["log"].unique()), []
    for method, own in scores.groupby("method", sort=False):
        skills = [own["skill"][own["log"] == log].to_numpy().mean() for log in logs]
        level = 100 * np.abs(np.log(own["ratio"].to_numpy())).mean()
        rows.append([method, *skills, np.mean(skills), level, own["seconds"].sum()])
    columns = ["Method", *logs, "Mean", "Level error", "Seconds"]
    return ReportTable(
        columns,
        rows,
        "Skill on real logs, the mean over each log's cut-offs",
        "Skill is by how many percent the log loss on the next clicks is below that of their own "
        "mean. Level error is the mean of 100 |log(predicted / actual)|. Seconds are for all the "
        "fits together. A blank means that the method does not apply at some cut-off.",
        formats=dict.fromkeys(columns, ".1f") | dict.fromkeys([*logs, "Mean"], ".2f"),
    )


def _loss_table(scores: pd.DataFrame) -> ReportTable:
    rows = []
    for method, own in scores.groupby("method", sort=False):
        cells = [f"{e.loss:.4f} ({e.ratio:.2f})" if e.loss > 0 else None for e in own.itertuples()]
        rows.append([method, *cells, own["loss"].to_numpy().mean(), own["seconds"].sum()])
    return ReportTable(
        ["Method", *scores["cutoff"].unique(), "Mean", "Seconds"],
        rows,
        "Repeat purchases: log loss (predicted / actual) on the 14 days after each cut-off",
        "Seconds are for all the fits together.",
        formats={"Mean": ".4f", "Seconds": ".1f"},
    )


def forecasts(scratch: Path) -> Iterator[ReportTable]:
    """The error of the conversions still to come, and how often their 90% interval held."""
    columns, logs = ["Log", "Forecast error", "Covered"], indexed_logs()
    for method in ("auto", "logreg_dfm"):
        rows = [
            [name, *np.mean([_forecast(method, log, cutoff) for cutoff in log.cutoffs], 0)]
            for name, log in logs.items()
        ]
        rows.append(["mean", *np.mean([row[1:] for row in rows], 0)])
        caption = f"Forecasts with {method}, the mean over each log's cut-offs"
        formats = dict.fromkeys(columns, ".1%")
        yield ReportTable(columns, rows, caption, _credits(list(logs)), formats)


def _forecast(method: str, log: RealLog, cutoff: str) -> tuple[float, bool]:
    total = defcvr.forecast(log.path, method=method, as_of=cutoff, **log.settings).total
    error = abs(total["to_come"] / (total["actual"] - total["observed"]) - 1)
    return error, total["lower"] <= total["actual"] <= total["upper"]
