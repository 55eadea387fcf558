# Processes on each node. Add trainer.accelerator=gpu to give each a GPU.
defaults:
  - cpu
  - _self_

devices: 2
