# @package _global_
defaults:
  - override /grid: quick

study:
  name: leaderboard
  description: Every method that applies to the data, on its default backbone.
  methods: [] # all presets, the user's own among them
  ours: [auto]
