_target_: defcvr.selection.StableDR
floor: 0.01 # as a share of the mean propensity
balance: 10.0
