# @package _global_
method:
  _target_: base_rate.BaseRate
