# Your own click log. See docs/logs.md.
defaults:
  - /schema/log
