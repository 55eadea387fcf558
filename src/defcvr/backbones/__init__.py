"""Models from field codes to a logit. Stored models name them by the paths exported here."""

from defcvr.backbones.base import Backbone
from defcvr.backbones.deep import MLP, NCF, DCNv2
from defcvr.backbones.factors import FFM, FM, MF
from defcvr.backbones.logistic import LogisticRegression

__all__ = ["FFM", "FM", "MF", "MLP", "NCF", "Backbone", "DCNv2", "LogisticRegression"]
