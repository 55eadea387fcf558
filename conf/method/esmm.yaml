# @package _global_
# The entire-space multi-task model (Ma et al. 2018).
defaults:
  - override /backbone: mlp
  - override /delay: none
  - override /selection: esmm
