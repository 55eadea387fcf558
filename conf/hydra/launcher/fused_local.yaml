# Each fit is one submitit job; its settings are hydra.launcher.via.*.
defaults:
  - fused
  - submitit_local@via
