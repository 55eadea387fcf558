defaults:
  - /schema/trainer
