# @package _global_
# Targeted doubly robust collaborative learning (Li, Lyu, Zheng & Wu 2023).
defaults:
  - override /backbone: mf
  - override /delay: none
  - override /selection: tdrcl
