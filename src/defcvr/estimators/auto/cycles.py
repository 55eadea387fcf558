"""The effects of a click's hour and weekday, where they recur from day to day."""

import numpy as np
from scipy.special import expit

from defcvr.cohorts.level import logit_shift
from defcvr.data.encoder import FIRST, Encoder
from defcvr.data.table import Floats, Table, sums
from defcvr.data.times import DAY
from defcvr.data.weights import evidence_weights
from defcvr.estimators.additive.backfitting import Backfit
from defcvr.estimators.additive.clumps import Cells
from defcvr.estimators.additive.effects import Effects
from defcvr.estimators.likelihood import Likelihood
from defcvr.serving.members import Additive, Fields

_LEAST_EVIDENCE = 5.0
"""A log Bayes factor of 150 to 1, since from then on a bid depends on the clock."""
_LEAST_TURNS = 3
"""In fewer turns of a cycle, a step or a sale could pass for it."""
_WEEK, _SWEEPS = 7, 3


def find_cycles(table: Table, encoder: Encoder, arrived: Floats, pilot: Additive) -> Additive:
    """What the hour and the weekday explain beyond the `pilot`; without tables if nothing.

    A click without a time gets the constant that keeps the mean rate.
    """
    days = np.nan_to_num(table.elapsed, posinf=0).astype(np.intp)
    days -= days.min()
    # The level is a centred weekly mean, which the first and the last days lack.
    inner = (days >= _WEEK // 2) & (days <= days.max() - _WEEK // 2)
    span = len(np.unique(days[inner])) * DAY
    columns = {
        encoder.cycle_columns[cycle.name]: cycle.size
        for cycle in encoder.cycles
        if span >= _LEAST_TURNS * cycle.step * cycle.steps
    }
    weight = evidence_weights(table)
    if not columns or not (weight * inner) @ table.converted:
        return Additive(0.0)
    codes = table.wide_codes()
    logits = pilot.logit(codes)
    seen, due = (
        np.convolve(sums(days, weight * part), np.ones(_WEEK), "same") + 1
        for part in (table.converted, expit(logits) * arrived)
    )
    level = logit_shift(seen / due, expit(logits).clip(1e-9, 0.999), weight)[days]
    likelihood = Likelihood(table.converted, arrived, weight * inner)
    fitted = Backfit(likelihood.derivatives, 0.0, logits + level)
    terms = {at: Effects(Cells(codes[:, at], size, days)) for at, size in columns.items()}
    fitted.sweep([*terms.values()], _SWEEPS)
    tables: dict[Fields, Floats] = {}
    for at, term in terms.items():
        if term.own_evidence > _LEAST_EVIDENCE:
            effects = term.values - np.average(term.values[codes[:, at]], weights=weight)
            lift = weight @ expit(logits + effects[codes[:, at]]) / (weight @ expit(logits))
            effects[:FIRST] = logit_shift(lift, expit(logits).clip(1e-9, 0.999), weight)
            tables[at,] = effects
    return Additive(0.0, tables)
