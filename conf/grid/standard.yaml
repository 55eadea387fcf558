# The paper's grid without the delay model's axis, so that all methods get the same 36 trials.
lr: [0.01, 0.015, 0.02, 0.03, 0.05, 0.1]
weight_decay: [1.0e-6, 1.0e-5, 1.0e-4, 3.0e-4, 1.0e-3, 5.0e-2]
