# @package _global_
# For commands that write only where they are told to: no run folder appears.
defaults:
  - hydra
  - _self_

hydra:
  run:
    dir: .
