# @package _global_
# Logistic regression with a mixture of Weibull delays.
defaults:
  - override /backbone: logreg
  - override /delay: weibull_mixture
  - override /selection: none
