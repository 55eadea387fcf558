# @package _global_
# Inverse propensity scoring (Schnabel et al. 2016).
defaults:
  - override /backbone: mf
  - override /delay: none
  - override /selection: ips
