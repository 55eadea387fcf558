"""Scoring trees by lookups, as in QuickScorer (Lucchese et al., SIGIR 2015).

A feature's code rules out the leaves on the far side of each split on that feature. So each code
has a mask, with a bit for every leaf of every tree that it leaves open, and the AND of a row's
masks has one bit left in each tree: the row's leaf.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from defcvr.data.table import Codes, Floats, Index

Masks = NDArray[np.unsignedinteger]

_BYTES_AT_ONCE = 2**17
"""Of masks. A batch's masks, and the wider numbers that follow from them, then stay in cache."""


@dataclass(frozen=True)
class LeafMasks:
    """Some trees. Each takes whole words, so a word has at most one bit left.

    Attributes:
        columns: For each column of the wide codes that is split on, its position, and the row of
            `masks` for each of its codes. Codes that no split tells apart may share a row.
        masks: `(rows, words)`.
        values: `(words, bits + 1)`: the value of each bit's leaf, and then 0 for no bit.
    """

    columns: tuple[tuple[int, Index], ...]
    masks: Masks
    values: Floats

    def total(self, codes: Codes) -> Floats:
        """The sum of the values of each row's leaves."""
        total, size = np.empty(len(codes)), max(_BYTES_AT_ONCE // self.masks[0].nbytes, 1)
        first, *others = (rows.take(codes[:, at]) for at, rows in self.columns)
        for start in range(0, len(codes), size):
            part = slice(start, start + size)
            reached = self.masks.take(first[part], 0)
            for rows in others:
                reached &= self.masks.take(rows[part], 0)
            total[part] = self._sum(reached)
        return total

    def row_total(self, codes: Sequence[int]) -> float:
        masks = self.masks.take([rows.item(codes[at]) for at, rows in self.columns], 0)
        return float(self._sum(np.bitwise_and.reduce(masks)))

    @cached_property
    def _starts(self) -> Index:
        return np.arange(0, self.values.size, self.values.shape[1])

    def _sum(self, reached: Masks) -> Floats:
        place = np.bitwise_count(reached - 1)  # The bits below the one that is left.
        return np.add.reduce(self.values.take(self._starts + place), -1)
