"""The effects of a click's hour and weekday, where they recur from day to day."""

import numpy as np
from scipy.special import expit

from defcvr.cohorts.level import logit_shift
from defcvr.data.encoder import FIRST, Encoder
from defcvr.data.table import Floats, Table
from defcvr.data.weights import sampling_noise, worth
from defcvr.estimators.additive.backfitting import Backfit
from defcvr.estimators.additive.clumps import Cells, click_days
from defcvr.estimators.additive.effects import Effects
from defcvr.serving.members import Additive, Fields

_LEAST_EVIDENCE = 5.0
"""A log Bayes factor of 150 to 1, since from then on a bid depends on the clock."""
_SWEEPS = 5


def find_cycles(table: Table, encoder: Encoder, arrived: Floats, pilot: Additive) -> Additive:
    """What the hour and the weekday explain beyond the `pilot`; without tables if nothing.

    A click without a time gets the constant that keeps the mean rate.
    """
    if not encoder.cycles:
        return Additive(0.0)
    codes, days = table.wide_codes(), click_days(table)
    weight, logits = worth(table) / sampling_noise(table), pilot.logit(codes)
    terms = {
        at: Effects(Cells(codes[:, at], encoder.columns[at].size, days))
        for at in encoder.cycle_columns.values()
    }
    # Each week has a level of its own, or a trend would pass for noise between days.
    weeks = Effects(Cells(days // 7, int(days.max()) // 7 + 1))
    fitted = Backfit(table.converted, arrived, weight, logits - pilot.intercept)
    fitted.sweep([weeks, *terms.values()], _SWEEPS)
    tables: dict[Fields, Floats] = {}
    for at, term in terms.items():
        if term.own_evidence > _LEAST_EVIDENCE:
            effects = term.values - np.average(term.values[codes[:, at]], weights=weight)
            lift = weight @ expit(logits + effects[codes[:, at]]) / (weight @ expit(logits))
            effects[:FIRST] = logit_shift(lift, expit(logits).clip(1e-9, 0.999), weight)
            tables[at,] = effects
    return Additive(0.0, tables)
