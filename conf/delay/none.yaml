_target_: defcvr.delays.Ignored
