# @package _global_
# The doubly robust risk with a constant imputed label.
defaults:
  - override /backbone: mf
  - override /delay: none
  - override /selection: dr
