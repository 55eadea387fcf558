"""Training: the LightningModules, and the fit that runs a stack of trials."""

from defcvr.methods.base import Method
from defcvr.methods.counting import Counting
from defcvr.methods.fitting import fit
from defcvr.methods.result import Fit
from defcvr.methods.tri_training import TriTraining

__all__ = ["Counting", "Fit", "Method", "TriTraining", "fit"]
