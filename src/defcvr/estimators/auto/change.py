"""`auto`'s questions to the cohort model: what to train with, and at what level to predict."""

import math
from dataclasses import dataclass, replace

import numpy as np

from defcvr.cohorts.clicks import Clicks, RowModel
from defcvr.cohorts.inference import Variances
from defcvr.cohorts.model import CohortModel
from defcvr.data.dataset import Dataset
from defcvr.data.encoder import FIRST, Categorical, Encoder
from defcvr.data.table import Table, slices
from defcvr.estimators.auto.correction import Correction
from defcvr.serving.members import Additive
from defcvr.serving.predictor import Predictor

_NOTED = 0.03
"""A smaller shift of the logit is not worth a sentence."""
_MOST_NAMED = 3


@dataclass(frozen=True)
class Change:
    """How one log moves in time.

    Attributes:
        mature: Whether only rows with final labels may be learned from.
        corrects: Whether the level is to allow for conversions that are still to come.
        start: For the cohort model.
    """

    correction: Correction
    mature: bool
    corrects: bool
    start: dict[int | None, Variances] | None = None

    def _clicks(self, data: Dataset, model: RowModel) -> Clicks:
        def usable(table: Table) -> Table:
            table = replace(
                table, propensity=self.correction.propensity(table.propensity), columns={}
            )
            if self.mature:
                return table.take(np.flatnonzero(table.elapsed >= data.clock.maturity))
            return table

        earlier = None if self.mature or data.earlier is None else usable(data.earlier)
        return Clicks.of(usable(data.train), data.clock, earlier, model)

    def with_offsets(
        self, data: Dataset, model: RowModel, cycles: Additive
    ) -> tuple[Dataset, "Change"]:
        """The data with each row's `offset`, so that no field takes credit for the time.

        A rough fit will do, and the level's goes on from it.
        """
        fields = range(len(data.encoder.inputs))
        cohorts = CohortModel(self._clicks(data, model), fields, speeds=False, rough=True)

        def offset(table: Table) -> Table:
            offsets = cohorts.offsets(table)
            for part in slices(len(table)) if cycles.tables else ():
                offsets[part] += cycles.logit(table.wide_codes(part))
            return table.with_columns(offset=offsets)

        timed = replace(data, train=offset(data.train), validation=offset(data.validation))
        return timed, replace(self, start=cohorts.variances)

    def levelled(self, model: Predictor, data: Dataset) -> Predictor:
        """The model at the lasting level."""
        clicks = self._clicks(data, model.row_model())
        cohorts = CohortModel(clicks, range(len(model.encoder.inputs)), start=self.start)
        scale = 1.0
        if not (self.corrects or self.mature):
            # A model that ignores the delay follows the same changes, and keeps its own bias.
            own = clicks.due * ~clicks.earlier
            scale = own @ clicks.curve.arrived(clicks.elapsed) / own.sum()
        return replace(model, level=cohorts.level(scale))


def describe_level(model: Predictor, table: Table) -> list[str]:
    """Sentences on how new clicks are rated apart from the table's own."""
    rows = table.sample(min(len(table), 50_000))
    codes, elapsed = table.codes(rows), table.elapsed[rows]
    moved = model.level.shift(codes) - model.level.shift(codes, elapsed) + np.zeros(len(rows))
    notes = []
    if abs(overall := float(moved.mean())) >= _NOTED:
        notes.append(
            "Drift: predictions are for the cut-off, where the odds are "
            f"{math.expm1(overall):+.0%} from the log's mean."
        )
    for track in model.level.tracks:
        if track.field is not None and (
            named := _changes(model.encoder, track.field, codes, moved)
        ):
            field = model.encoder.inputs[track.field].name
            notes.append(f"Changes in {field}, as odds now against their own mean: {named}.")
    return notes


def _changes(encoder: Encoder, at: int, codes: np.ndarray, moved: np.ndarray) -> str:
    field, count = encoder.inputs[at], np.bincount(codes[:, at])
    own = np.bincount(codes[:, at], moved) / np.maximum(count, 1)
    apart = np.abs(own - np.median(moved)) * (count > 0)

    def name(code: int) -> str:
        if code < FIRST:
            return "rare or empty values"
        return (
            field.values[code - FIRST]
            if isinstance(field, Categorical)
            else f"bin {code - FIRST + 1}"
        )

    largest = [code for code in np.argsort(-apart)[:_MOST_NAMED] if apart[code] >= 3 * _NOTED]
    return ", ".join(f"{name(code)} {math.expm1(own[code]):+.0%}" for code in largest)
