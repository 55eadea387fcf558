model_checkpoint:
  _target_: pytorch_lightning.callbacks.ModelCheckpoint
  monitor: val/log_loss
  save_top_k: 1
  save_last: false
