# @package _global_
# The protocol of Yasui et al. (2020): train on 21 days, test on the next, seven days running.
dataset:
  train_period: 21d
study:
  days: 7
  references: false
  metrics: [test/log_loss, test/pr_auc, test/normalized_log_loss, test/calibration_ratio]
  labels:
    logreg: LR
    logreg_dfm: DFM
    logreg_fsiw: LR-FSIW
    ffm: FFM
    ffm_fsiw: FFMIW
    delay.deadline: Counterfactual deadline (days)
  notes:
    - Each rolling test day stands in the place of a seed.
