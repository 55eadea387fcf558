"""LightGBM on the censored likelihood."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from defcvr.data.encoder import Encoder
from defcvr.data.table import Floats, Table, slices
from defcvr.estimators.likelihood import Rows
from defcvr.serving.trees import Features, Tree, Trees
from defcvr.system.progress import progress
from defcvr.system.threads import lightgbm_threads, thread_count

PARAMETERS: dict[str, Any] = {
    "learning_rate": 0.05,
    "num_leaves": 31,
    "min_data_in_leaf": 50,
    # A young conversion has a full gradient and almost no information. These two bound its step.
    "lambda_l2": 10.0,
    "min_sum_hessian_in_leaf": 1.0,
    "feature_fraction": 0.8,
    "min_data_per_group": 100,
    "cat_smooth": 10.0,
    "cat_l2": 10.0,
    "seed": 0,
}
"""The defaults, under LightGBM's main names."""
FIXED: dict[str, Any] = {
    "objective": "none",
    "metric": "none",
    # The codes are bins already, and `Trees` holds sums of constant leaves.
    "max_bin": 255,
    "min_data_in_bin": 1,
    "feature_pre_filter": False,
    "use_missing": True,
    "zero_as_missing": False,
    "boosting": "gbdt",
    "linear_tree": False,
    "num_class": 1,
    # Each column is summed by one thread, so their number does not change the result.
    "deterministic": True,
    "force_col_wise": True,
    "is_enable_sparse": False,
    "enable_bundle": False,
    "verbosity": -1,
}
_PATIENCE = 50
"""Rounds without a better validation loss. Fewer would often stop at a chance dip."""


def grow(
    encoder: Encoder,
    table: Table,
    arrived: Floats,
    weight: Floats,
    parameters: Mapping[str, Any],
    rounds: int,
    validation: Rows | None = None,
    patience: int | None = _PATIENCE,
    least: int = 0,
    threads: int | None = None,
) -> tuple[Trees, list[float]]:
    """Trees for the logit less the table's `offset`, and the validation loss by round from 0.

    Args:
        arrived, weight: As in `Rows`.
        parameters: What differs from `PARAMETERS`.
        patience: With `validation`, stop this many rounds after the best one, the curve's
            `argmin`, and keep the trees up to that. None keeps all `rounds`.
        least: So many rounds are kept in any case.
        threads: By default all that the process may use.
    """
    by_rows = threads == 1
    threads = lightgbm_threads(threads or thread_count())
    import lightgbm

    rows, features = Rows(table, arrived, weight), Features.of(encoder)
    intercept = rows.intercept()
    curve = [validation.loss(intercept)] if validation else []
    settings = _in_rows(PARAMETERS | dict(parameters), float(weight.mean()))
    settings = {"num_threads": threads} | settings | FIXED
    if by_rows:  # With one thread that gives the same sums, in a quarter less time.
        settings |= {"force_col_wise": False, "force_row_wise": True}
    train = _dataset(features, table, settings)
    if not any(train.feature_num_bin(at) > 1 for at in range(train.num_feature())):
        return Trees(features, intercept), curve
    booster = lightgbm.Booster(settings, train)
    if validation:
        booster.add_valid(_dataset(features, validation.table, settings, train), "validation")

    def record(logits: Any, _: Any) -> tuple[str, float, bool]:
        assert validation
        curve.append(validation.loss(intercept + logits))
        return "loss", curve[-1], False

    def objective(logits: Any, _: Any) -> tuple[Floats, Floats]:
        score, information = rows.derivatives(intercept + logits)
        return np.negative(score, out=score), information

    kept = best = 0
    with progress("Growing trees", rounds) as advance:
        for done in range(1, rounds + 1):
            booster.update(fobj=objective)
            advance()
            if validation:
                booster.eval_valid(record)
            if not (validation and patience) or done <= least or curve[done] < curve[best]:
                # A round that finds no split adds no tree.
                kept, best = booster.current_iteration(), done
            elif done >= best + patience:
                break
    roots = [tree["tree_structure"] for tree in booster.dump_model()["tree_info"][:kept]]
    trees = tuple(Tree.from_lightgbm(root) for root in roots if "split_index" in root)
    return Trees(features, intercept, trees), curve


def _in_rows(settings: dict[str, Any], clicks: float) -> dict[str, Any]:
    """LightGBM counts rows where we count clicks, of which the mean row has so many."""
    clicks = max(clicks, 1)
    counts = {
        n: math.ceil(settings[n] / clicks) for n in ("min_data_in_leaf", "min_data_per_group")
    }
    return settings | counts | {"cat_smooth": settings["cat_smooth"] / clicks}


def _dataset(features: Features, table: Table, settings: dict[str, Any], like: Any = None) -> Any:
    import lightgbm

    values = np.empty((len(table), len(features.positions)), np.float32)
    for part in slices(len(table)):
        values[part] = features.values(table.wide_codes(part))
    categorical = [at for at, numeric in enumerate(features.numeric) if not numeric]
    return lightgbm.Dataset(
        values, table.converted, reference=like, categorical_feature=categorical, params=settings
    ).construct()
