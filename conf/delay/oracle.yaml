_target_: defcvr.delays.Oracle
