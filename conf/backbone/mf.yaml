_target_: defcvr.backbones.MF
dim: 4
biases: true # false gives the paper's bare dot product
