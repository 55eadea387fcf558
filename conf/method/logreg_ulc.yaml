# @package _global_
# Logistic regression on corrected labels (Wang et al. 2023).
defaults:
  - override /backbone: logreg
  - override /delay: ulc
  - override /selection: none
