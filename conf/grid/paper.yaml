# Hu & Zhou's ranges. A method without a delay model needs only grid=standard.
lr: [0.01, 0.015, 0.02, 0.03, 0.05, 0.1]
weight_decay: [1.0e-6, 1.0e-5, 1.0e-4, 3.0e-4, 1.0e-3, 5.0e-2]
delay_weight_decay: [1.0e-4, 1.0e-2]
