# @package _global_
# The delayed feedback model with Weibull delays.
defaults:
  - override /backbone: mlp
  - override /delay: weibull
  - override /selection: none
