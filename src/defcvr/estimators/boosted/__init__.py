"""Boosted trees: `method=lightgbm`, and the function that grows them."""

from defcvr.estimators.boosted.estimator import BoostedTrees
from defcvr.estimators.boosted.growing import PARAMETERS, Rows, grow

__all__ = ["PARAMETERS", "BoostedTrees", "Rows", "grow"]
