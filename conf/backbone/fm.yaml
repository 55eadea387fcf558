_target_: defcvr.backbones.FM
dim: 8
