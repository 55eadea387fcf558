# @package _global_
# What every command that trains one method has. A method's preset chooses among these groups.
defaults:
  - _self_
  - /backbone: logreg
  - /delay: none
  - /selection: none
  - /callbacks: none
  - /scheduler: none

# Null settings are set from the backbone and the size of the data.
seed: 0
lr: null
weight_decay: null
factor_penalty: null
delay_weight_decay: null
imputation_weight_decay: null
