# @package _global_
# A multi-layer perceptron on the labels as observed.
defaults:
  - override /backbone: mlp
  - override /delay: none
  - override /selection: none
