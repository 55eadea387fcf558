_target_: defcvr.delays.Weibull
features: true
