# A simulated click log whose CVR and delays are known. See docs/logs.md.
defaults:
  - /schema/synthetic_log
