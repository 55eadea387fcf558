_target_: defcvr.backbones.MLP
dim: 4
hidden: [8]
