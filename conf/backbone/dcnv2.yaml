_target_: defcvr.backbones.DCNv2
dim: 8
hidden: [32]
depth: 2
