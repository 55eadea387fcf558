# @package _global_
# Stabilised doubly robust learning (Li, Zheng & Wu 2023).
defaults:
  - override /backbone: mf
  - override /delay: none
  - override /selection: stabledr
