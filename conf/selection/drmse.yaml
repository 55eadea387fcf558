_target_: defcvr.selection.JointLearning
propensity: auto # or naive_bayes, logistic, popularity, given
floor: 0.01 # as a share of the mean propensity
power: 1.0 # for popularity
target: mse
bias_share: 0.5
