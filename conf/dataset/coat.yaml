# Coat: real ratings with a random test set, and simulated delays. See docs/ratings.md.
defaults:
  - /schema/coat
