# @package _global_
# Joint learning aimed at the bias of the DR risk (Dai et al. 2022).
defaults:
  - override /backbone: mf
  - override /delay: none
  - override /selection: drbias
