_target_: hydra_plugins.defcvr_fused.plugins.FusedLauncher
workers: null
