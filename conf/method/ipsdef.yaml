# @package _global_
# IPS on the delayed feedback likelihood (Hu & Zhou 2024).
defaults:
  - override /backbone: mf
  - override /delay: exponential
  - override /selection: ips
