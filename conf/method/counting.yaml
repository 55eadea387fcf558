# @package _global_
# A reference: each user's and item's smoothed rate, added in log odds.
method:
  _target_: defcvr.estimators.Counting
  smoothing: 5
