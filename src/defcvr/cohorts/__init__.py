"""The cohort model: how a log moves in time, per segment, and how sure that is. No torch.

`clicks` and `counts` tabulate a log, `priors` and `inference` fit any such table, `common` and
`segments` say what is fitted, and `model` joins them. `level` and `pending` are the answers.
"""

from defcvr.cohorts.clicks import Clicks
from defcvr.cohorts.level import Level
from defcvr.cohorts.model import CohortModel
from defcvr.cohorts.pending import COVERAGE, Pending

__all__ = ["COVERAGE", "Clicks", "CohortModel", "Level", "Pending"]
