# @package _global_
# Matrix factorisation on the labels as observed.
defaults:
  - override /backbone: mf
  - override /delay: none
  - override /selection: none
