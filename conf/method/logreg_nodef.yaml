# @package _global_
# Logistic regression with a kernel hazard (Yoshikawa & Imai 2018).
defaults:
  - override /backbone: logreg
  - override /delay: nodef
  - override /selection: none
