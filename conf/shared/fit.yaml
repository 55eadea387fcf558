# @package _global_
# Null settings are set from the backbone and the size of the data.
seed: 0
lr: null
weight_decay: null
factor_penalty: null
delay_weight_decay: null
imputation_weight_decay: null
