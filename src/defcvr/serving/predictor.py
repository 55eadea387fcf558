"""A trained model of any kind: all that prediction needs."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from defcvr import __version__
from defcvr.cohorts.clicks import RowModel, still_converts
from defcvr.cohorts.level import Level
from defcvr.data.curve import DelayCurve
from defcvr.data.dataset import Dataset
from defcvr.data.encoder import UNSEEN, Encoder
from defcvr.data.table import Codes, Floats
from defcvr.serving.members import Additive, Arrays, DelayModel, Member, Stored


@dataclass(frozen=True)
class StreamState:
    """What a stream needs in order to go on: its position and settings, and its learners' state."""

    description: dict[str, Any]
    arrays: Arrays


@dataclass(frozen=True)
class Predictor:
    """`cvr = sigmoid(sum of the members' logits + the level)`, from wide codes.

    Attributes:
        curve: The log's delay curve, which serves all rows unless there is a `delay` model.
        level: What the cohort model adds to the logit.
        value: Members whose sum is the log of a conversion's mean value net of refunds, if the
            log had values.
        about: How the model was made, and how its source's files are read.
    """

    encoder: Encoder
    curve: DelayCurve
    members: tuple[Member, ...]
    delay: DelayModel | None = None
    level: Level = field(default_factory=Level)
    value: tuple[Member, ...] = ()
    stream: StreamState | None = None
    about: dict[str, Any] = field(default_factory=dict)

    @cached_property
    def reads_click_time(self) -> bool:
        """Whether the hour or the weekday of a click changes its `cvr`."""
        cycles = self.encoder.cycle_columns.values()
        return any(at in member.columns for member in self.members for at in cycles)

    def logit(self, codes: Codes, elapsed: Floats | None = None) -> Floats:
        """Of a click made now or, with `elapsed`, that long before the cut-off."""
        return self._sum(self.members, codes) + self.level.shift(codes, elapsed)

    def cvr(self, codes: Codes, elapsed: Floats | None = None) -> Floats:
        """The chance of converting within the window."""
        with np.errstate(over="ignore"):
            return 1 / (1 + np.exp(-self.logit(codes, elapsed)))

    def conversion_value(self, codes: Codes) -> Floats:
        """The mean value of a conversion, net of refunds. Times `cvr`, it is that of a click."""
        return np.exp(self._sum(self.value, codes))

    def arrived(self, codes: Codes, elapsed: Floats) -> Floats:
        """The chance that a conversion, if there is one, has come after `elapsed` days."""
        if self.delay is None:
            return self.curve.arrived(elapsed)
        return self.delay.arrived(self._as_known_to(self.delay, codes), elapsed)

    def pending(self, codes: Codes, elapsed: Floats, cvr: Floats) -> Floats:
        """The chance of converting still, for a click that has not after `elapsed` days."""
        return still_converts(cvr, self.arrived(codes, elapsed))

    def row_model(self) -> RowModel:
        """This model without its level, for the cohort model to fit one."""
        return RowModel(replace(self, level=Level()).cvr, self.arrived)

    def level_now(self) -> list[Additive]:
        """The level of a click made now, as members."""
        sizes, members = self.encoder.sizes, []
        for track in self.level.tracks:
            if track.field is None:
                members.append(Additive(track.shifts[0][0]))
            elif track.codes:
                members.append(
                    Additive(0.0, {(track.field,): track.table(sizes[track.field])[:, 0]})
                )
        return members

    def grown_since(self, part: Stored) -> dict[int, int]:
        """Of the part's `columns`, those to which the encoder has added values since."""
        now = self.encoder.columns
        return {at: size for at, size in part.columns.items() if size < now[at].size}

    def _sum(self, members: Sequence[Member], codes: Codes) -> Floats:
        total = np.zeros(len(codes))
        for member in members:
            total += member.logit(self._as_known_to(member, codes))
        return total

    def _as_known_to(self, part: Stored, codes: Codes) -> Codes:
        """A value that the encoder has gained since the part was trained is unseen to it."""
        if grown := self.grown_since(part):
            codes = codes.copy()
            for at, size in grown.items():
                codes[codes[:, at] >= size, at] = UNSEEN
        return codes


def describe(method: str, data: Dataset, notes: Sequence[str] = ()) -> dict[str, Any]:
    """The `about` of a predictor that the preset `method` has fitted to `data`."""
    origin = {"defcvr": __version__, "method": method, "notes": [*data.notes, *notes]}
    return origin | data.provenance
