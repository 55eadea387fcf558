# @package _global_
# Doubly robust joint learning (Wang et al. 2019).
defaults:
  - override /backbone: mf
  - override /delay: none
  - override /selection: drjl
