"""A vector for each code of each field: the NumPy counterpart of an `Embedding`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from defcvr.data.encoder import Encoder
from defcvr.data.table import Codes, Index
from defcvr.serving.members import check_columns

_NUMBERS_AT_ONCE = 2**17
"""A batch's vectors then stay in the processor's cache."""


@dataclass(frozen=True)
class FieldVectors:
    """The vectors of the first fields of the wide codes.

    Attributes:
        table: `(codes, width)`, one field's codes after another's.
        sizes: How many codes each field had in training.
    """

    table: NDArray[np.float32]
    sizes: tuple[int, ...]

    @classmethod
    def checked(cls, table: np.ndarray, sizes: Sequence[int], encoder: Encoder) -> Self:
        """Raises a ValueError unless there is a finite vector for each code."""
        vectors = cls(table, tuple(sizes))
        check_columns(vectors.columns, encoder)
        if table.dtype != np.float32 or table.ndim != 2 or not 0 < len(table) == sum(sizes):
            raise ValueError(f"a part's vectors do not fit fields of the sizes {[*sizes]}")
        if not (table.size and np.isfinite(table).all()):
            raise ValueError("a part's vectors are empty or infinite")
        return vectors

    @property
    def columns(self) -> Mapping[int, int]:
        return dict(enumerate(self.sizes))

    @cached_property
    def starts(self) -> Index:
        """Where each field's codes start in the table."""
        return np.cumsum([0, *self.sizes[:-1]])

    def index(self, codes: Codes) -> Index:
        """`(fields, rows)`: where each vector is in the table."""
        return np.add(codes.T[: len(self.sizes)], self.starts[:, None], order="C")

    def sum(self, index: Index) -> NDArray[np.float32]:
        """Of the fields' vectors, for each row."""
        return np.add.reduce(self.table.take(index, 0))

    def batches(self, rows: int) -> Iterator[slice]:
        size = max(_NUMBERS_AT_ONCE // (len(self.sizes) * self.table.shape[1]), 1)
        return (slice(start, start + size) for start in range(0, rows, size))
