# @package _global_
# The delayed feedback model with log-normal delays.
defaults:
  - override /backbone: mlp
  - override /delay: lognormal
  - override /selection: none
