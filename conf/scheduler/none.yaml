# No scheduler: trainer.stopping alone changes the learning rate.
