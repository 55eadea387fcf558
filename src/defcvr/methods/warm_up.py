"""Keeping Lightning's own callbacks from acting on a method's warm-up."""

import math

import torch
from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import EarlyStopping, ModelCheckpoint


def forget_scores(trainer: Trainer) -> None:
    """Makes the next score the best so far, for `EarlyStopping` and `ModelCheckpoint`.

    Otherwise they would stop tri-training within its pre-training, and keep an epoch of that.
    """
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if isinstance(callback, EarlyStopping | ModelCheckpoint) and callback.monitor:
            worst = torch.tensor(math.inf if callback.mode == "min" else -math.inf)
            if isinstance(callback, EarlyStopping):
                callback.best_score, callback.wait_count = worst, 0
            else:
                callback.best_k_models = dict.fromkeys(callback.best_k_models, worst)
