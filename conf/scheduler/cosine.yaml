# Set trainer.max_epochs with it, and trainer.stopping=none to reach its end.
_target_: torch.optim.lr_scheduler.CosineAnnealingLR
T_max: ${trainer.max_epochs}
