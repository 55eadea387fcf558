_target_: defcvr.delays.Piecewise
bins: 64
features: true
