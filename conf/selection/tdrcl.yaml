_target_: defcvr.selection.TDRCL
floor: 0.01 # as a share of the mean propensity
