"""A log as it would have looked at an earlier cut-off, which shows what a cut-off hides."""

from dataclasses import dataclass

import numpy as np

from defcvr.data.curve import DelayCurve
from defcvr.data.table import Flags, Floats, Table
from defcvr.errors import NotApplicableError


def choose_deadline(curve: DelayCurve, elapsed: Floats) -> float:
    """The shortest deadline whose weights would be about as right as any deadline's.

    With deadline `t`, the weight model learns `F(e) / F(e + t)` in place of `F(e)`, and only for
    `e` up to the log's span less `t`. The first makes recent rows weigh too little, the second
    old rows too much; the delay curve says by how much. The CVR model never sees `e`, so what
    counts is the sum of the two: the weighted conversions should add up to the eventual ones.
    """
    span = float(elapsed.max())
    sample = np.quantile(elapsed[:: max(len(elapsed) // 100_000, 1)], np.linspace(0, 1, 201))
    candidates = np.linspace(0, min(0.8 * span, curve.clock.maturity), 41)[1:, None]
    if tick := curve.clock.resolution:
        candidates = np.ceil(candidates / tick - 1e-6) * tick
    known = np.minimum(sample, span - candidates)
    learned = curve.arrived(known) / np.maximum(curve.arrived(known + candidates), 1e-9)
    learned[:, sample >= curve.clock.maturity] = 1
    error = np.abs((curve.arrived(sample) / np.maximum(learned, 1e-9)).mean(axis=1) - 1)
    return float(candidates[np.argmax(error <= error.min() + 1e-3), 0])


@dataclass(frozen=True)
class EarlierCutoff:
    """The log as it would have looked `deadline` days before its cut-off.

    Attributes:
        kept: The rows that had been clicked by then.
        missed: Of those, the rows that have converted since.
    """

    table: Table
    deadline: float
    kept: Flags
    missed: Flags

    @classmethod
    def of(cls, table: Table, curve: DelayCurve, deadline: float | None) -> "EarlierCutoff":
        settled = bool((table.elapsed >= curve.clock.maturity).all())
        deadline = deadline or (0.0 if settled else choose_deadline(curve, table.elapsed))
        half_tick = curve.clock.resolution / 2
        kept = table.elapsed > deadline + half_tick
        if not (kept & table.converted).any():
            raise NotApplicableError(
                f"No converted row is older than the deadline of {deadline:g} days; the log spans "
                f"{table.elapsed.max():g}. Set a shorter delay.deadline, or use method=auto."
            )
        missed = kept & (table.delay + half_tick >= table.elapsed - deadline)
        return cls(table, deadline, kept, missed)
