defaults:
  - /schema/logger
