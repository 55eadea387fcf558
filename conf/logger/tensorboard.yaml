# Needs `pip install 'defcvr[tensorboard]'`. It writes into the run's folder.
_target_: pytorch_lightning.loggers.TensorBoardLogger
name: tensorboard
default_hp_metric: false
