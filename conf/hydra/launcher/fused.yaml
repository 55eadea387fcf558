_target_: hydra_plugins.defcvr_fused.plugins.FusedLauncher
workers: null # local processes; by default one per core, as memory allows
