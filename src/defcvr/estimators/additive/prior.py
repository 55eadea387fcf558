"""What the pilot has found, in the form that other learners need."""

from dataclasses import dataclass

import numpy as np

from defcvr.data.table import Floats
from defcvr.serving.members import Additive


@dataclass(frozen=True)
class Prior:
    """Normal priors of the effects, and a start.

    Attributes:
        estimate: The pilot's own effects. It has a table for each field, and then one for each
            pair of fields that interact.
        centres: What those effects are shrunk towards.
        spreads: Each table's standard deviation around its centres.
        design_effects: For each code of each table, how many times its rows overstate their
            evidence by coming in clumps.
        relevance: For each field, how likely it is to matter to the delay: as likely as to the
            rate, and no less so than fields in general.
        rows: How many clicks the rows are worth.
    """

    estimate: Additive
    centres: Additive
    spreads: list[float]
    design_effects: Floats
    relevance: list[float]
    rows: float

    @property
    def pairs(self) -> tuple[tuple[int, int], ...]:
        return self.estimate.pairs

    @property
    def precisions(self) -> Floats:
        """For each code, the penalty that shrinks a fit to all rows as far as the clumps demand."""
        sizes = [table.size for table in self.estimate.tables.values()]
        return np.repeat(np.array(self.spreads) ** -2, sizes) * self.design_effects
