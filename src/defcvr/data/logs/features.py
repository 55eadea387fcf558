"""Learns vocabularies and bins from the rows before the cut-off, and applies them."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from defcvr.data.encoder import MISSING, Categorical, Encoder, Numeric
from defcvr.data.table import Codes, Floats

CONSTANT = Numeric("(no features)", ())
"""The one field of a model that has no features. It needs no column."""


def by_frequency(
    codes: Codes, values: pa.Array, weight: Floats | None = None
) -> tuple[pa.Array, np.ndarray]:
    """The values that `codes` point to and their counts, most frequent first and then by text."""
    counts = np.bincount(codes + 1, weight, len(values) + 1)[1:]
    table = pa.table({"value": values, "count": counts}).filter(counts > 0)
    table = table.take(pc.sort_indices(table, [("count", "descending"), ("value", "ascending")]))
    return table["value"], np.asarray(table["count"])


def vocabulary(
    name: str, codes: Codes, values: pa.Array, weight: Floats | None, min_count: int, limit: int
) -> Categorical:
    values, counts = by_frequency(codes, values, weight)
    common = min(int((counts >= min_count).sum()), limit)
    return Categorical(name, tuple(values[:common].to_pylist()), tuple(values[common:].to_pylist()))


def quantile_edges(
    numbers: np.ndarray, bins: int, weight: Floats | None = None
) -> tuple[float, ...]:
    """Edges of at most `bins` bins of about equal counts.

    They lie halfway between values, so that a value stays in its bin when rounded to float32.
    """
    values, counts = np.unique(numbers, return_counts=True)
    if weight is not None:
        counts = np.bincount(np.searchsorted(values, numbers), weight, len(values))
    below = np.arange(len(values) - 1)
    if len(values) > bins:
        crossed = np.searchsorted(np.cumsum(counts), np.arange(1, bins) * counts.sum() / bins)
        below = np.unique(np.minimum(crossed, len(values) - 2))
    return tuple((values[below] / 2 + values[below + 1] / 2).tolist())


def encode(encoder: Encoder, columns: Mapping[str, pa.Array] | pa.RecordBatch, rows: int) -> Codes:
    """`encoder.encode`, which looks each distinct text up once."""
    codes = np.empty((len(encoder.inputs), rows), np.int32)
    for place, field in zip(codes, encoder.inputs, strict=True):
        if field == CONSTANT:
            place[:] = MISSING
        elif isinstance(field, Numeric):
            place[:] = field.encode(columns[field.name])
        else:
            column = columns[field.name]
            known = np.append(field.encode(column.dictionary), MISSING)
            place[:] = known.take(np.asarray(column.indices.fill_null(-1)))
    return encoder.complete(np.ascontiguousarray(codes.T))
