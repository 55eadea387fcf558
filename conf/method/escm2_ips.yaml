# @package _global_
# ESMM with an IPS risk (Wang et al. 2022).
defaults:
  - override /backbone: mlp
  - override /delay: none
  - override /selection: escm2_ips
