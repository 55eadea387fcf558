"""The scores as a torchmetrics `Metric`."""

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from defcvr.errors import DefcvrError
from defcvr.metrics.scores import Scoring, pooled_scores, user_scores


class CVRMetrics(Metric):
    """Collects probabilities and labels, and computes every score in float64.

    The stock metrics guess per batch whether they were given logits, count users without a
    positive as 0, and rank user by user, which takes seconds where this takes milliseconds.
    """

    full_state_update = False
    cvr: list[Tensor]
    label: list[Tensor]
    weight: list[Tensor]
    user: list[Tensor]

    def __init__(self, scoring: Scoring | None = None, top_k: int = 10, sync: bool = True) -> None:
        super().__init__(sync_on_compute=sync)
        self.scoring, self.top_k = scoring or Scoring(), top_k
        for name in ("cvr", "label", "weight", "user"):
            self.add_state(name, default=[], dist_reduce_fx="cat")

    def update(
        self, cvr: Tensor, label: Tensor, weight: Tensor | None = None, user: Tensor | None = None
    ) -> None:
        if not ((cvr >= 0) & (cvr <= 1)).all():
            raise DefcvrError("Predictions must be probabilities; some are NaN or outside [0, 1].")
        self.cvr.append(cvr.double())
        self.label.append(label.bool())
        if weight is not None:
            self.weight.append(weight.double())
        if user is not None:
            self.user.append(user)

    def compute(self) -> dict[str, Tensor]:
        cvr, label = (dim_zero_cat(state).cpu().numpy() for state in (self.cvr, self.label))
        weight = dim_zero_cat(self.weight).cpu().numpy() if len(self.weight) else None
        scores = pooled_scores(cvr, label, weight, self.scoring.bins)
        if len(self.user):
            user = dim_zero_cat(self.user).cpu().numpy()
            scores |= user_scores(cvr, label, user, self.top_k, self.scoring.empty_users)
        return {name: torch.tensor(value, dtype=torch.float64) for name, value in scores.items()}
