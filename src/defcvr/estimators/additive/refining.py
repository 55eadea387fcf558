"""From the pilot's fit to a sample to a fit to all rows, which rare values need."""

from collections.abc import Mapping

import numpy as np

from defcvr.data.table import Index, slices, sums
from defcvr.estimators.additive.effects import Effects
from defcvr.estimators.likelihood import Likelihood, Rows
from defcvr.serving.members import Additive, Fields, Member
from defcvr.system.memory import require_memory

_SWEEPS = 2
"""The start is close, and each sweep has to read all rows."""


class _Part:
    """Some rows, in as few bytes as will do."""

    def __init__(self, rows: Rows, part: slice, start: Additive, other: Member | None) -> None:
        codes, self.sizes = rows.table.codes(part), start.sizes
        self.likelihood = Likelihood(
            rows.table.converted[part], rows.arrived[part], rows.weight[part]
        )
        logits = rows.offset[part] + start.logit(codes) + (other.logit(codes) if other else 0)
        self.logits = logits.astype(np.float32)
        self.columns = [
            column.astype(np.min_scalar_type(size))
            for column, size in zip(codes.T, self.sizes, strict=True)
        ]

    def place(self, fields: Fields) -> Index:
        """Each row's, in the flattened table of these fields."""
        place = self.columns[fields[0]].astype(np.intp)
        for at in fields[1:]:
            place = place * self.sizes[at] + self.columns[at]
        return place


def refine(
    terms: Mapping[Fields, Effects], rows: Rows, start: Additive, other: Member | None
) -> float:
    """Takes the terms to their mode on these rows, and returns the change of the intercept.

    Args:
        terms: With fixed priors, by their fields.
        start: Their sum so far.
        other: A further term of the logit, which stays as it is.
    """
    require_memory(
        len(rows.table) * (4 + sum(np.min_scalar_type(size).itemsize for size in start.sizes)),
        "Fitting the effects to all rows",
        "Set dataset.max_rows or dataset.train_period, or name fewer features.",
    )
    parts, moved = [_Part(rows, part, start, other) for part in slices(len(rows.table))], 0.0
    for fields in sorted(terms, key=lambda fields: terms[fields].cells.size) * _SWEEPS:
        totals = np.zeros((2, size := terms[fields].cells.size))
        for part in parts:
            place = part.place(fields)
            totals += [sums(place, x, size) for x in part.likelihood.derivatives(part.logits)]
        shift, change = terms[fields].settle(*totals)
        moved, change = moved + shift, change.astype(np.float32)
        for part in parts:
            part.logits += change.take(part.place(fields))
    return moved
