"""`method=auto`: a pilot sets the priors, a stacked search the rest, and a last fit averages."""

from defcvr.estimators.auto.planner import Auto

__all__ = ["Auto"]
