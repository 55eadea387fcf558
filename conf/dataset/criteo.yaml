# Your own copy of the Criteo Conversion Logs. See docs/logs.md.
defaults:
  - /schema/criteo
