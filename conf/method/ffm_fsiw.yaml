# @package _global_
# FFMIW: an FFM with feedback shift importance weights (Yasui et al. 2020).
defaults:
  - override /backbone: ffm
  - override /delay: fsiw
  - override /selection: none
