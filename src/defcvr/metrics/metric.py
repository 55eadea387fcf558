"""The scores as a torchmetrics `Metric`."""

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from defcvr.metrics.scores import Scoring, all_scores, require_probabilities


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
        require_probabilities(cvr.detach().double().cpu().numpy())
        self.cvr.append(cvr.double())
        self.label.append(label.bool())
        if weight is not None:
            self.weight.append(weight.double())
        if user is not None:
            self.user.append(user)

    def compute(self) -> dict[str, Tensor]:
        cvr, label = (dim_zero_cat(state).cpu().numpy() for state in (self.cvr, self.label))
        weight, user = (
            dim_zero_cat(state).cpu().numpy() if len(state) else None
            for state in (self.weight, self.user)
        )
        scores = all_scores(cvr, label, weight, user, self.scoring, self.top_k)
        return {name: torch.tensor(value, dtype=torch.float64) for name, value in scores.items()}
