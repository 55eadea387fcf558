_target_: defcvr.selection.SNIPS
propensity: auto # or naive_bayes, logistic, popularity, given
floor: 0.01 # as a share of the mean propensity
power: 1.0 # for popularity
