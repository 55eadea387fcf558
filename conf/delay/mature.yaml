_target_: defcvr.delays.Mature
