# @package _global_
# The default.
defaults:
  - override /backbone: logreg
  - override /delay: piecewise
  - override /selection: none
