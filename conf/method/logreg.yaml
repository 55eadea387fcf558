# @package _global_
# Logistic regression on the labels as observed.
defaults:
  - override /backbone: logreg
  - override /delay: none
  - override /selection: none
