# @package _global_
# Asymmetric tri-training with IPS teachers (Saito 2020).
defaults:
  - override /backbone: mf
  - override /delay: none
  - override /selection: ips

method:
  _target_: defcvr.methods.TriTraining
  pretrain_epochs: 6
  tolerance: 0.1
