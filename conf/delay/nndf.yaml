_target_: defcvr.delays.NnDF
deadline: null # in days; null chooses it from the data
divisor: all # or kept, as published
