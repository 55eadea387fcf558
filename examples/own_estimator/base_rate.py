"""The simplest estimator: one rate for all clicks, corrected for the delay."""

from collections.abc import Sequence

from scipy.special import logit

from defcvr.config.trial import Trial
from defcvr.data.dataset import Dataset
from defcvr.estimators import Estimator, Fit, FitContext
from defcvr.serving.members import Additive
from defcvr.serving.predictor import Predictor


class BaseRate(Estimator):
    def fit(self, data: Dataset, trials: Sequence[Trial], context: FitContext) -> list[Fit]:
        member = Additive(intercept=float(logit(data.curve.rate(data.train))))
        return [Fit(trial, Predictor(data.encoder, data.curve, (member,))) for trial in trials]
