"""Scores of the order of predictions. Tied rows count as if in every order alike."""

import numpy as np

from defcvr.data.table import Flags, Floats, Index


class Ranking:
    """Rows from the highest prediction down, within each group, in blocks of ties."""

    def __init__(
        self, cvr: Floats, label: Flags, weight: Floats | None = None, group: Index | None = None
    ) -> None:
        order = np.argsort(-cvr)
        if group is not None:
            order = order[np.argsort(group[order], kind="stable")]
        new_group = np.arange(len(cvr)) == 0
        if group is not None:
            new_group[1:] = np.diff(group[order]) != 0
        new_block = new_group | (np.diff(cvr[order], prepend=0) != 0)
        self._row_group, self._row_block = np.cumsum(new_group) - 1, np.cumsum(new_block) - 1
        self._place = np.arange(len(cvr)) - np.flatnonzero(new_group)[self._row_group]
        self._group = self._row_group[new_block]
        weight = np.ones(len(cvr)) if weight is None else weight[order]
        self._positive = np.bincount(self._row_block, weight * label[order])
        self._negative = np.bincount(self._row_block, weight * ~label[order])
        self.positives: Floats = np.bincount(self._group, self._positive).astype(float)
        self.negatives: Floats = np.bincount(self._group, self._negative).astype(float)

    def auc(self) -> Floats:
        """Of each group that has both labels."""
        below = np.cumsum(self.negatives)[self._group] - np.cumsum(self._negative)
        won = np.bincount(self._group, self._positive * (below + self._negative / 2))
        pairs = self.positives * self.negatives
        return won[pairs > 0] / pairs[pairs > 0]

    def average_precision(self) -> float:
        """The area under the precision-recall steps, for rows in one group."""
        found, seen = np.cumsum(self._positive), np.cumsum(self._positive + self._negative)
        return float((self._positive * found)[seen > 0] @ (1 / seen[seen > 0]) / found[-1])

    def top(self, k: int) -> tuple[Floats, Floats]:
        """NDCG and recall at `k`, of each group that has a positive. Rows must be unweighted."""
        gain = (self._positive / (self._positive + self._negative))[self._row_block]
        gain = gain * (self._place < k)
        scored = self.positives > 0
        found = np.bincount(self._row_group, gain)[scored]
        discounted = np.bincount(self._row_group, gain / np.log2(self._place + 2))[scored]
        best = np.minimum(self.positives[scored], k).astype(int)
        ideal = np.cumsum(1 / np.log2(np.arange(best.max(initial=0)) + 2))[best - 1]
        return discounted / ideal, found / self.positives[scored]
