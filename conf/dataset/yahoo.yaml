# Your own copy of Yahoo! R3, with simulated delays. See docs/ratings.md.
defaults:
  - /schema/yahoo
