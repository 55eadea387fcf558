"""Training: the LightningModules, and the fit that runs a stack of trials."""

from defcvr.methods.auto import Auto
from defcvr.methods.base import Method
from defcvr.methods.counting import Counting
from defcvr.methods.fitting import fit
from defcvr.methods.result import Fit
from defcvr.methods.tri_training import TriTraining

__all__ = ["Auto", "Counting", "Fit", "Method", "TriTraining", "fit"]
