# @package _global_
# Logistic regression with feedback shift importance weights (Yasui et al. 2020).
defaults:
  - override /backbone: logreg
  - override /delay: fsiw
  - override /selection: none
