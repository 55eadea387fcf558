"""What a metric's name says: how it is shown, and which values are better."""

import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

_HIGHER_IS_BETTER = re.compile(r"auc|ndcg|recall|precision|accuracy|normalized_log_loss|likelihood")
_LABELS = {
    "auc": "AUC",
    "user_auc": "User AUC",
    "pr_auc": "PR-AUC",
    "ndcg": "NDCG",
    "normalized_log_loss": "Normalised log loss",
    "calibration_ratio": "Predicted/actual",
    "true_rmse": "RMSE to true CVR",
    "true_ratio": "Predicted/true",
}
_USUAL_FOR_RATINGS = ("auc", "ndcg@*", "recall@*", "log_loss", "calibration_ratio", "true_rmse")
_USUAL_FOR_LOGS = ("log_loss", "auc", "pr_auc", "calibration_ratio", "true_rmse")


def is_ratio(metric: str) -> bool:
    """Whether the metric is best at 1."""
    return metric.endswith(("calibration_ratio", "true_ratio"))


def cost(metric: str, value: float) -> float:
    """The value on a scale where lower is better."""
    if is_ratio(metric):
        return abs(value - 1)
    return -value if _HIGHER_IS_BETTER.search(metric) else value


def metric_label(metric: str) -> str:
    split, _, rest = metric.rpartition("/")
    if split not in ("test", "val"):
        return metric
    name, at, depth = rest.partition("@")
    label = _LABELS.get(name, name.replace("_", " ").capitalize()) + at + depth
    return label if split == "test" else f"{label} (validation)"


def shown_metrics(measured: Iterable[str], wanted: Sequence[str] = ()) -> list[str]:
    """Those of `wanted` that were measured, or else of the usual ones. `*` matches any text."""
    known = sorted(set(measured), key=lambda name: (len(name), name))
    ranked = any(name.startswith("test/ndcg@") for name in known)
    usual = [f"test/{name}" for name in (_USUAL_FOR_RATINGS if ranked else _USUAL_FOR_LOGS)]
    for patterns in (wanted, usual):
        if found := [name for pattern in patterns for name in known if fnmatchcase(name, pattern)]:
            return list(dict.fromkeys(found))
    return []
