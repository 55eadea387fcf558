_target_: defcvr.backbones.NCF
dim: 4
hidden: [8]
