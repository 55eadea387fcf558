# Hu & Zhou's training on Coat; their batch size on Yahoo is 256.
defaults:
  - cpu
  - _self_

batch_size: 128
stopping: paper
max_epochs: 1000
