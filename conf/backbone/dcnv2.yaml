_target_: defcvr.backbones.DCNv2
dim: 4
hidden: [16]
depth: 2
