# @package _global_
# Logistic regression with a piecewise-constant hazard.
defaults:
  - override /backbone: logreg
  - override /delay: piecewise
  - override /selection: none
