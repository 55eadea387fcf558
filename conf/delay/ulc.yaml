_target_: defcvr.delays.ULC
deadline: null # in days; null chooses it from the data
learning_rate: 0.1 # the paper's is 0.01
trees: null # null stops on held-out rows; the paper's are [300, 900]
