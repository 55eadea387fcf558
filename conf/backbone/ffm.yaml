_target_: defcvr.backbones.FFM
dim: 4
