_target_: defcvr.delays.Exponential
features: true
