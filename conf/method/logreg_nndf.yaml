# @package _global_
# Logistic regression on the non-negative risk (Kato & Yasui 2020).
defaults:
  - override /backbone: logreg
  - override /delay: nndf
  - override /selection: none
