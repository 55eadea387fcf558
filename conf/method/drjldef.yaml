# @package _global_
# DR-JL on the delayed feedback likelihood (Hu & Zhou 2024).
defaults:
  - override /backbone: mf
  - override /delay: exponential
  - override /selection: drjl
