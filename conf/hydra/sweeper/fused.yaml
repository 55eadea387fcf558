_target_: hydra_plugins.defcvr_fused.plugins.FusedSweeper
max_batch_size: null
params: null
