"""`method=auto`: a pilot fit sets the priors, a stacked search the rest, and a final fit averages."""

from defcvr.methods.auto.planner import Auto

__all__ = ["Auto"]
