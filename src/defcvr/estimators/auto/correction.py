"""Which selection correction the data can support."""

from dataclasses import dataclass

import numpy as np

from defcvr.config.spec import ComponentSpec
from defcvr.data.dataset import Dataset
from defcvr.data.table import Floats
from defcvr.data.weights import effective_share
from defcvr.estimators.base import UNCORRECTED

_FLOORS = (0.01, 0.02, 0.05, 0.1, 0.2)
"""Tried in turn. A floor trades bias for variance, so the lowest that will do is taken."""
_LEAST_EFFECTIVE = 0.1
"""Weights that leave less than this share of the rows effective are capped, or not used."""
_LEAST_OF_EACH = 10
"""Random rows of each label. With fewer, the offset's error would exceed a third of a logit."""


@dataclass(frozen=True)
class Correction:
    """A decision and its reason.

    Attributes:
        floor: Under the propensities, as a share of their mean, if rows are weighted.
        offset: Whether the intercept is to be set from the random sample. If positives are `k`
            times as likely to be observed as negatives, the observed log odds are the true ones
            plus `log k`, whatever the features: one constant undoes it, and no row needs a weight.
        is_given: Whether the user has chosen it.
    """

    selection: ComponentSpec
    note: str
    floor: float | None = None
    offset: bool = False
    is_given: bool = False

    def propensity(self, raw: Floats | None) -> Floats | None:
        return None if raw is None or self.floor is None else _floored(raw, self.floor)


def _floored(propensity: Floats, floor: float) -> Floats:
    return np.maximum(propensity, floor / np.mean(1 / propensity))


def choose_correction(data: Dataset, given: ComponentSpec) -> Correction:
    """`given` is the preset's selection correction; any but none is the user's own choice."""
    if given.config() != UNCORRECTED:
        return Correction(given, "Selection: corrected as set by selection=.", is_given=True)
    if data.unbiased_validation:
        count, positives = len(data.validation), int(data.validation.converted.sum())
        if min(positives, count - positives) < _LEAST_OF_EACH:
            reason = f"{count:,} random rows with {positives:,} positives are too few to go by"
            return Correction(given, f"Selection: not corrected, as {reason}.")
        how = f"an offset matches the mean of the {count:,} held-out random rows"
        return Correction(given, f"Selection: {how}.", offset=True)
    if data.train.propensity is None:
        if data.unobserved is not None:
            reason = "the model already conditions on all that a click model could see"
        else:
            reason = "the log has no propensities; the CVRs hold for clicks like the logged ones"
        return Correction(given, f"Selection: not corrected, as {reason}.")
    for floor in _FLOORS:
        share = effective_share(_floored(data.train.propensity, floor))
        if share >= _LEAST_EFFECTIVE:
            settings = {"propensity": "given", "floor": floor, "power": 1.0}
            how = f"rows weigh 1 / propensity, up to {1 / floor:g} times the mean"
            return Correction(
                ComponentSpec("selection", "defcvr.selection.IPS", settings),
                f"Selection: {how}, which leaves {share:.0%} of them effective.",
                floor,
            )
    reason = "the propensities overlap too poorly: a few rows would carry all the weight"
    return Correction(given, f"Selection: not corrected, as {reason}.")
