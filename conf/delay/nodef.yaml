_target_: defcvr.delays.NoDeF
kernels: 16
features: true
