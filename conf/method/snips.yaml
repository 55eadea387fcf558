# @package _global_
# Self-normalised inverse propensity scoring.
defaults:
  - override /backbone: mf
  - override /delay: none
  - override /selection: snips
