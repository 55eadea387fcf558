# defcvr.config.trainer.TrainerConfig describes these. There is no schema, so that any argument of
# Lightning's Trainer may be added.
batch_size: null
max_epochs: 200
stopping: validation
patience: null
tolerance: null
epoch_rows: 2000000
checkpoint_seconds: 20.0
accelerator: cpu
devices: 1
num_nodes: 1
