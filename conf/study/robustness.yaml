# @package _global_
defaults:
  - override /dataset: synthetic
  - override /grid: none

dataset:
  users: 600
  items: 120
  rows: 15000
  test_items: 40
  validation_share: 0.5
study:
  name: robustness
  description: The error against the true CVR, as selection and delay grow and the delay's shape changes.
  methods: [mf, ips, dfm_weibull, ipsdef, drjldef, auto]
  ours: [auto]
  seeds: 3
  references: false
  conditions:
    dataset.delay.mislabel_ratio: [0.1, 0.4]
    dataset.outcome_selection: [0.0, 0.75, 1.5]
    dataset.delay.distribution: [exponential, weibull, lognormal]
  metrics: [test/true_rmse, test/true_ratio]
  labels:
    dataset.outcome_selection: Selection by outcome
    dataset.delay.mislabel_ratio: Mislabel ratio
    dataset.delay.distribution: Delay distribution
  notes:
    - A positive is exp(selection) times as likely to be observed as a negative.
