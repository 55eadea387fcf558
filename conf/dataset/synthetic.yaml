# Simulated ratings whose CVR, propensities and delays are known. See docs/ratings.md.
defaults:
  - /schema/synthetic
