_target_: defcvr.delays.SharedCurve
