_target_: defcvr.backbones.MLP
dim: 8
hidden: [32]
