_target_: defcvr.selection.ESCM2
floor: 0.01 # as a share of the mean propensity
estimator: dr
joint_weight: 0.5
risk_weight: 0.5
