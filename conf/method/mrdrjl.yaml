# @package _global_
# More robust doubly robust joint learning (Guo et al. 2021).
defaults:
  - override /backbone: mf
  - override /delay: none
  - override /selection: mrdrjl
