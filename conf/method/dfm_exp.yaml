# @package _global_
# The delayed feedback model (Chapelle 2014) on an MLP.
defaults:
  - override /backbone: mlp
  - override /delay: exponential
  - override /selection: none
