# @package _global_
# Boosted trees on the censored likelihood; see docs/methods.md.
defaults:
  - override /delay: curve
  - override /selection: none

method:
  _target_: defcvr.estimators.BoostedTrees
  leaves: null
  rounds: null # Null chooses them on later clicks.
  parameters: {} # Any others of LightGBM's, as in +method.parameters.max_depth=6.
