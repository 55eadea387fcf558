"""All the scores of one set of predictions."""

from dataclasses import dataclass
from typing import Annotated, ClassVar, SupportsFloat

import numpy as np

from defcvr.config.settings import Count, Settings, one_of
from defcvr.data.table import Flags, Floats, Index
from defcvr.errors import DefcvrError
from defcvr.metrics.ranking import Ranking


@dataclass
class Scoring(Settings):
    """The `metrics` group.

    Attributes:
        empty_users: `skip` leaves users without a positive out of NDCG and recall. `paper` gives
            them NDCG 1 and recall 0, as Hu & Zhou's code does.
        bins: Quantile bins for the calibration error and the reliability diagram.
    """

    prefix: ClassVar[str] = "metrics."
    empty_users: Annotated[str, one_of("skip", "paper")] = "skip"
    bins: Count = 10


def log_losses(cvr: Floats | float, label: Flags) -> Floats:
    """Per row. A certain and wrong prediction costs about 36, not infinity."""
    return -np.log(np.maximum(np.where(label, cvr, 1 - cvr), np.finfo(float).eps))


def reliability(
    cvr: Floats, label: Flags, weight: Floats | None, bins: int
) -> tuple[Floats, Floats, Floats]:
    """The mean prediction, the actual rate and the share of rows in each quantile bin.

    Bins of equal width would put every row in the first when conversions are rare.
    """
    weight = np.ones(len(cvr)) if weight is None else weight
    edges = np.sort(cvr)[np.arange(1, bins) * len(cvr) // bins]
    place = np.searchsorted(edges, cvr, side="right")
    total, predicted, actual = (np.bincount(place, weight * v) for v in (1, cvr, label))
    used = total > 0
    return predicted[used] / total[used], actual[used] / total[used], total[used] / total.sum()


def pooled_scores(cvr: Floats, label: Flags, weight: Floats | None, bins: int) -> dict[str, float]:
    """Scores that the labels leave undefined, such as AUC without a positive, are left out."""
    predicted, actual, share = reliability(cvr, label, weight, bins)
    scores: dict[str, SupportsFloat] = {
        "log_loss": np.average(log_losses(cvr, label), weights=weight),
        "brier": np.average((cvr - label) ** 2, weights=weight),
        "calibration_error": share @ np.abs(predicted - actual),
    }
    if actual.any():
        ranking = Ranking(cvr, label, weight)
        scores["calibration_ratio"] = (share @ predicted) / (share @ actual)
        scores["pr_auc"] = ranking.average_precision()
        if ranking.negatives.any():
            [scores["auc"]] = ranking.auc()
    return {name: float(value) for name, value in scores.items()}


def user_scores(cvr: Floats, label: Flags, user: Index, k: int, empty: str) -> dict[str, float]:
    ranking = Ranking(cvr, label, group=user)
    ndcg, recall = ranking.top(k)
    without = len(ranking.positives) - len(ndcg)
    if empty == "paper":
        ndcg, recall = np.append(ndcg, np.ones(without)), np.append(recall, np.zeros(without))
    per_user = {"user_auc": ranking.auc(), f"ndcg@{k}": ndcg, f"recall@{k}": recall}
    means = {name: float(values.mean()) for name, values in per_user.items() if len(values)}
    return means | {"users_without_positive": float(without)}


def all_scores(
    cvr: Floats,
    label: Flags,
    weight: Floats | None,
    user: Index | None,
    scoring: Scoring,
    top_k: int,
) -> dict[str, float]:
    """The pooled scores and, if the rows have users, those by user. All are in float64."""
    require_probabilities(cvr)
    cvr = cvr.astype(np.float64, copy=False)
    weight = None if weight is None else weight.astype(np.float64, copy=False)
    scores = pooled_scores(cvr, label, weight, scoring.bins)
    if user is not None:
        scores |= user_scores(cvr, label, user, top_k, scoring.empty_users)
    return scores


def require_probabilities(cvr: Floats) -> None:
    if not ((cvr >= 0) & (cvr <= 1)).all():
        raise DefcvrError("Predictions must be probabilities; some are NaN or outside [0, 1].")


def normalized_log_loss(log_loss: float, baseline: float) -> float:
    """The percentage by which a log loss is below that of a constant prediction."""
    return 100 * (1 - log_loss / baseline)


def truth_scores(cvr: Floats, true_cvr: Floats) -> dict[str, float]:
    return {
        "true_rmse": float(np.sqrt(np.mean((cvr - true_cvr) ** 2))),
        "true_ratio": float(cvr.mean() / true_cvr.mean(dtype=np.float64)),
    }
