# @package _global_
# The delayed feedback model (Chapelle 2014).
defaults:
  - override /backbone: logreg
  - override /delay: exponential
  - override /selection: none
