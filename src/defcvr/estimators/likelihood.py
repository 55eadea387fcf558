"""The censored likelihood for second-order learners: a row has converted with chance `p F`.

With `a = (1 - p) / (1 - p F)`, the logit has the score `a (y - p F)` and the Fisher information
`a p F (1 - p)`. Where `F` is 1, that is the usual cross-entropy.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import expit, logit

from defcvr.data.dataset import Dataset
from defcvr.data.table import Flags, Floats, Index, Table
from defcvr.data.weights import worth
from defcvr.metrics.scores import log_losses

_MOST_LOGIT = 30
"""Within this, the odds and their products stay finite in single precision."""


class Likelihood:
    """Some rows' labels `y`, their `F`, and the number of clicks that each is worth.

    It works in single precision, where `exp` is several times as fast, and so through the odds
    `o = (1 - p) / p`, which do not round to 0 as `1 - p` does.
    """

    def __init__(self, label: Flags | Floats, arrived: Floats, weight: Floats) -> None:
        self.label = label
        self.arrived, self.weight = (np.asarray(each, np.float32) for each in (arrived, weight))

    def base_logit(self) -> float:
        seen, due = (np.sum(self.weight * x, dtype=np.float64) for x in (self.label, self.arrived))
        return float(logit(np.clip(seen / due, 1e-6, 0.99)))

    def derivatives(self, logits: Floats) -> tuple[Floats, Floats]:
        """Each row's score and information."""
        odds = np.negative(logits, dtype=np.float32)
        np.exp(odds.clip(-_MOST_LOGIT, _MOST_LOGIT, out=odds), out=odds)
        cvr = 1 / (1 + odds)
        gain = self.weight * odds
        gain /= odds + (1 - self.arrived)
        seen = cvr * self.arrived
        score = gain * (self.label - seen)
        for factor in (seen, odds, cvr):
            gain *= factor
        return score, gain


@dataclass(frozen=True)
class Rows:
    """A table's rows, with each one's `F` and the number of clicks that it is worth.

    The table's `offset`, if it has one, is added to all logits.
    """

    table: Table
    arrived: Floats
    weight: Floats

    @classmethod
    def held_out(cls, table: Table, data: Dataset) -> "Rows":
        """To be scored as every method's validation rows are, whatever its corrections."""
        return cls(table, data.curve.arrived(table.elapsed), worth(table))

    def take(self, index: Index) -> "Rows":
        return Rows(self.table.take(index), self.arrived[index], self.weight[index])

    @cached_property
    def likelihood(self) -> Likelihood:
        """With ULC's labels, if the table has them."""
        label = self.table.columns.get("corrected_label", self.table.converted)
        return Likelihood(label, self.arrived, self.weight)

    @cached_property
    def offset(self) -> Floats:
        return self.table.columns.get("offset", np.zeros(len(self.table), np.float32))

    def losses(self, logits: Floats | float) -> Floats:
        """Each row's, times its weight."""
        cvr = expit(np.add(logits, self.offset, dtype=np.float64))
        return self.weight * log_losses(cvr * self.arrived, self.table.converted)

    def loss(self, logits: Floats | float) -> float:
        return float(self.losses(logits).sum() / self.weight.sum(dtype=float))

    def derivatives(self, logits: Floats | float) -> tuple[Floats, Floats]:
        return self.likelihood.derivatives(np.add(logits, self.offset, dtype=np.float32))

    def level_step(self, logits: Floats | float) -> float:
        """One step of Fisher scoring for a constant added to the logits."""
        score, information = (each.sum(dtype=np.float64) for each in self.derivatives(logits))
        return float(np.clip(score / (information + 1e-12), -1, 1))

    def intercept(self) -> float:
        """The constant logit that fits best, by Fisher scoring from the base rate."""
        intercept = self.likelihood.base_logit()
        for _ in range(5):
            intercept += self.level_step(intercept)
        return intercept
