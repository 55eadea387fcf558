lr: [0.03, 0.1]
weight_decay: [1.0e-5, 1.0e-4, 1.0e-3]
