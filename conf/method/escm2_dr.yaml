# @package _global_
# ESMM with a DR risk (Wang et al. 2022).
defaults:
  - override /backbone: mlp
  - override /delay: none
  - override /selection: escm2_dr
