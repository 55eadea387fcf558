"""Corrections for conversions that have not arrived yet: from a logit to a loss per row."""

from defcvr.delays.base import Delay, cross_entropy
from defcvr.delays.baselines import Ignored, Mature, Oracle
from defcvr.delays.censored import Censored
from defcvr.delays.flexible import NoDeF, Piecewise
from defcvr.delays.parametric import Exponential, LogNormal, Weibull, WeibullMixture
from defcvr.delays.reweighting import FSIW, ULC, NnDF
from defcvr.delays.shared_curve import SharedCurve

__all__ = [
    "FSIW",
    "ULC",
    "Censored",
    "Delay",
    "Exponential",
    "Ignored",
    "LogNormal",
    "Mature",
    "NnDF",
    "NoDeF",
    "Oracle",
    "Piecewise",
    "SharedCurve",
    "Weibull",
    "WeibullMixture",
    "cross_entropy",
]
