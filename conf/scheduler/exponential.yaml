_target_: torch.optim.lr_scheduler.ExponentialLR
gamma: 0.9 # per epoch
