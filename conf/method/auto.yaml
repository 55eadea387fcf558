# @package _global_
# The default. It sets its own penalties and selection correction; see docs/auto.md.
defaults:
  - override /backbone: fm
  - override /delay: piecewise
  - override /selection: none

method:
  _target_: defcvr.estimators.Auto
