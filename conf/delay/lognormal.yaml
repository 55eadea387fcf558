_target_: defcvr.delays.LogNormal
features: true
