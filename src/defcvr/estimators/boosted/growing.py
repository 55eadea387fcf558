"""LightGBM on the censored likelihood, in which a row has converted with chance `p F`.

With `a = (1 - p) / (1 - p F)`, the logit has the gradient `-a (y - p F)` and the Fisher information
`a p F (1 - p)`. Where `F` is 1, that is the usual cross-entropy.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy.special import expit, logit

from defcvr.data.dataset import Dataset
from defcvr.data.encoder import Encoder
from defcvr.data.table import Floats, Table
from defcvr.data.weights import worth
from defcvr.estimators.additive.backfitting import score_and_information
from defcvr.metrics.scores import log_losses
from defcvr.serving.trees import Features, Tree, Trees
from defcvr.system.progress import progress
from defcvr.system.threads import lightgbm_threads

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
_ROWS_AT_ONCE = 2**18


@dataclass(frozen=True)
class Rows:
    """A table's rows, with each one's `F` and the number of clicks that it is worth."""

    table: Table
    arrived: Floats
    weight: Floats

    @classmethod
    def held_out(cls, table: Table, data: Dataset) -> "Rows":
        """To be scored as every method's validation rows are, whatever its corrections."""
        return cls(table, data.curve.arrived(table.elapsed), worth(table))

    def cvr(self, logits: Floats | float) -> Floats:
        return expit(logits + self.table.columns.get("offset", np.float64(0)))

    def loss(self, logits: Floats | float) -> float:
        losses = log_losses(self.cvr(logits) * self.arrived, self.table.converted)
        return float(np.average(losses, weights=self.weight))

    def derivatives(self, logits: Floats | float) -> tuple[Floats, Floats]:
        """The loss's gradient and Fisher information, with ULC's labels if the table has them."""
        label: Any = self.table.columns.get("corrected_label", self.table.converted)
        score, information = score_and_information(
            self.cvr(logits), label, self.arrived, self.weight
        )
        return -score, information

    def level_step(self, logits: Floats | float) -> float:
        """One step of Fisher scoring for a constant added to the logits."""
        gradient, information = self.derivatives(logits)
        return -float(np.clip(gradient.sum() / (information.sum() + 1e-12), -1, 1))

    def intercept(self) -> float:
        """The constant logit that fits best, by Fisher scoring from the base rate."""
        rate = self.weight @ self.table.converted / (self.weight @ self.arrived)
        intercept = float(logit(np.clip(rate, 1e-6, 0.99)))
        for _ in range(5):
            intercept += self.level_step(intercept)
        return intercept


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
) -> tuple[Trees, list[float]]:
    """Trees for the logit less the table's `offset`, and the validation loss by round from 0.

    Args:
        arrived, weight: As in `Rows`.
        parameters: What differs from `PARAMETERS`.
        patience: With `validation`, stop this many rounds after the best one, the curve's
            `argmin`, and keep the trees up to that. None keeps all `rounds`.
        least: So many rounds are kept in any case.
    """
    threads = lightgbm_threads(torch.get_num_threads())
    import lightgbm

    rows, features = Rows(table, arrived, weight), Features.of(encoder)
    intercept = rows.intercept()
    curve = [validation.loss(intercept)] if validation else []
    settings = _in_rows(PARAMETERS | dict(parameters), float(weight.mean()))
    settings = {"num_threads": threads} | settings | FIXED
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

    kept = best = 0
    with progress("Growing trees", rounds) as advance:
        for done in range(1, rounds + 1):
            booster.update(fobj=lambda logits, _: rows.derivatives(intercept + logits))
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
    for start in range(0, len(table), _ROWS_AT_ONCE):
        part = slice(start, start + _ROWS_AT_ONCE)
        values[part] = features.values(table.wide_codes(part))
    categorical = [at for at, numeric in enumerate(features.numeric) if not numeric]
    return lightgbm.Dataset(
        values, table.converted, reference=like, categorical_feature=categorical, params=settings
    ).construct()
