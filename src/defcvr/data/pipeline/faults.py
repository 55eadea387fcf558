"""Rows and weights that cannot be right."""

from dataclasses import dataclass

import numpy as np

from defcvr.data.pipeline.events import Events
from defcvr.data.table import Flags, Floats
from defcvr.data.times import NEVER
from defcvr.errors import DefcvrError, counted

_WEIGHT = "A weight is the number of clicks that a row stands for"


@dataclass(frozen=True)
class Fault:
    """Rows that cannot be right. A snapshot leaves them out, and training refuses the log."""

    problem: str
    remedy: str


def faulty_cells(events: Events, usable: Flags) -> tuple[Flags, list[Fault]]:
    """The usable rows that have a time, a weight and a propensity, and the faults of the others."""
    roles, clicked, faults = events.roles, events.clicked(), []
    checks = {f"with no time in '{roles.click_time}'": events.click_time == NEVER}
    if roles.weight:
        _refuse_revenue(events, roles.weight, usable & clicked)
        bad = clicked & ~(events.number(roles.weight) >= 0)
        checks[f"with an empty or negative weight in '{roles.weight}'"] = bad
    if roles.propensity:
        chance = events.number(roles.propensity)
        bad = clicked & ~((chance > 0) & (chance <= 1))
        checks[f"whose propensity in '{roles.propensity}' is not in (0, 1]"] = bad
    for problem, bad in checks.items():
        if len(rows := np.flatnonzero(usable & bad)):
            places = ", ".join(map(events.place, rows[:3]))
            problem = f"{counted(len(rows), 'row')} {problem} ({places})."
            faults.append(Fault(problem, "Mend or remove those rows."))
            usable = usable & ~bad
    return usable, faults


def _refuse_revenue(events: Events, name: str, rows: Flags) -> None:
    weighted, unconverted = rows & (events.number(name) > 0), rows & ~events.ever_converted()
    if weighted.any() and unconverted.any() and not (weighted & unconverted).any():
        raise DefcvrError(
            f"Only converted rows have a weight in '{name}', so it is an outcome such as revenue. "
            f"{_WEIGHT}; unset dataset.weight."
        )


def refuse_weightless(name: str, weight: Floats, converted: Flags) -> None:
    if not weight.any():
        raise DefcvrError(f"Every weight in '{name}' is 0. {_WEIGHT}; check dataset.weight.")
    if converted.any() and not weight[converted].any():
        raise DefcvrError(
            f"Every converted row has the weight 0 in '{name}'. {_WEIGHT}; check dataset.weight."
        )
