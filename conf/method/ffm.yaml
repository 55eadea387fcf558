# @package _global_
# A field-aware factorisation machine on the labels as observed.
defaults:
  - override /backbone: ffm
  - override /delay: none
  - override /selection: none
