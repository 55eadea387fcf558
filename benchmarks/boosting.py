"""LightGBM and CatBoost as their own users run them, on raw columns with native categories.

Each has its library's defaults, stops early on the latest 15% of its rows, and is fitted again on
all of them for that many rounds.
"""

from collections.abc import Callable
from typing import Any

import lightgbm
import pandas as pd

import defcvr
from defcvr.data.table import Floats
from defcvr.errors import NotApplicableError

Predict = Callable[[pd.DataFrame], Floats]
Settings = dict[str, Any]
"""Those of `defcvr.CVRModel`."""

_HELD_OUT, _MOST_ROUNDS, _PATIENCE = 0.15, 1000, 50


def delay_ignored(known: pd.DataFrame, settings: Settings) -> pd.DataFrame:
    """The rows to train on, with their `label` and `weight`."""
    delay = known[settings["conversion_time"]] - known[settings["click_time"]]
    return known.assign(label=(delay <= length(settings["window"])).astype(int), weight=1.0)


def mature_rows(known: pd.DataFrame, settings: Settings) -> pd.DataFrame:
    final = known[settings["click_time"]] + length(settings["window"]) < settings["as_of"]
    return delay_ignored(known[final], settings)


def fsiw_weights(known: pd.DataFrame, settings: Settings) -> pd.DataFrame:
    weights = defcvr.row_weights(known, **settings)
    row, label, weight = (weights[name].to_numpy() for name in ("row", "converted", "weight"))
    return known.iloc[row - 1].assign(label=label, weight=weight)[weight > 0]


def length(text: str) -> pd.Timedelta:
    return pd.Timedelta(text.upper())


def _by_time(rows: pd.DataFrame, settings: Settings) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The earlier rows, and the latest ones."""
    rows = rows.sort_values(settings["click_time"], kind="stable")
    count = int(len(rows) * (1 - _HELD_OUT))
    if rows["label"].iloc[:count].nunique() < 2:
        raise NotApplicableError("Its rows do not hold both labels.")
    return rows.iloc[:count], rows.iloc[count:]


def fit_lightgbm(rows: pd.DataFrame, settings: Settings) -> Predict:
    def features(part: pd.DataFrame) -> pd.DataFrame:
        # LightGBM maps the categories of later frames to those that it was trained on.
        return part[settings["numeric"]].join(part[settings["categorical"]].astype("category"))

    def dataset(part: pd.DataFrame) -> lightgbm.Dataset:
        return lightgbm.Dataset(features(part), part["label"], weight=part["weight"])

    defaults = {"objective": "binary", "verbose": -1}
    earlier, latest = map(dataset, _by_time(rows, settings))
    stop = lightgbm.early_stopping(_PATIENCE, verbose=False)
    stopped = lightgbm.train(defaults, earlier, _MOST_ROUNDS, [latest], callbacks=[stop])
    model = lightgbm.train(defaults, dataset(rows), stopped.best_iteration)
    return lambda later: model.predict(features(later))


def fit_catboost(rows: pd.DataFrame, settings: Settings) -> Predict:
    from catboost import CatBoostClassifier, Pool

    def pool(part: pd.DataFrame) -> Pool:
        text = part[settings["categorical"]].astype("string").fillna("").astype(object)
        features = part[settings["numeric"]].astype(float).join(text)
        return Pool(features, part.get("label"), settings["categorical"], weight=part.get("weight"))

    quiet = {"verbose": False, "allow_writing_files": False}
    earlier, latest = map(pool, _by_time(rows, settings))
    stopped = CatBoostClassifier(_MOST_ROUNDS, early_stopping_rounds=_PATIENCE, **quiet)
    stopped.fit(earlier, eval_set=latest)
    # Left to itself, CatBoost would choose a higher rate for the fewer rounds.
    model = CatBoostClassifier(stopped.tree_count_, stopped.learning_rate_, **quiet).fit(pool(rows))
    return lambda later: model.predict_proba(pool(later))[:, 1]


LIBRARIES = {"LightGBM": fit_lightgbm, "CatBoost": fit_catboost}
TRAINING_ROWS = {
    "delay ignored": delay_ignored,
    "mature rows": mature_rows,
    "FSIW weights": fsiw_weights,
}
