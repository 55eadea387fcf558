# @package _global_
defaults:
  - override /backbone: mf
  - override /delay: two_waits
  - override /selection: ips
