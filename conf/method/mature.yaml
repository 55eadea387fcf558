# @package _global_
# Logistic regression on the rows older than the window.
defaults:
  - override /backbone: logreg
  - override /delay: mature
  - override /selection: none
