# Lightning's own rule. Add trainer.stopping=none to let it alone decide.
early_stopping:
  _target_: pytorch_lightning.callbacks.EarlyStopping
  monitor: val/log_loss
  patience: 3
  min_delta: 0.0
