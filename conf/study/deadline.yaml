# @package _global_
defaults:
  - /shared/yasui
  - _self_
  - override /dataset: criteo
  - override /grid: quick

study:
  name: deadline
  description: How FSIW's log loss depends on the counterfactual deadline.
  methods: [logreg, logreg_fsiw]
  ours: [logreg_fsiw]
  conditions:
    delay.deadline: [1, 2, 3, 5, 7, 10, 14]
