"""The usual training loop: one model, small batches, stock Adam. Its losses are the product's."""

import numpy as np
import torch

from defcvr.config.recipe import Recipe
from defcvr.config.trainer import TrainerConfig
from defcvr.config.trial import Trial
from defcvr.data.dataset import Dataset
from defcvr.data.table import Floats
from defcvr.methods import CVRDataModule, Method
from defcvr.methods.callbacks.stopping import TrialHistory
from defcvr.stacking.batch import as_tensor


def plain_fit(
    config: dict[str, object], data: Dataset, trial: Trial, batch_size: int, epochs: int | None
) -> tuple[Floats, Floats, int]:
    """Validation and test predictions, and the epochs run. None stops by the paper's rule."""
    stopping = "none" if epochs else "paper"
    training = TrainerConfig(batch_size=batch_size, max_epochs=epochs or 1000, stopping=stopping)
    method = Method.for_data(Recipe.of(config), data, [trial])
    batches = CVRDataModule(data, seed=trial.seed, batch_size=batch_size)
    method.prepare_for(batches)
    groups = [
        {"params": [p], "weight_decay": decay.item()} for p, decay in method.stack.decays.items()
    ]
    lr = method.stack.trials[0].lr or 0
    optimiser, progress = torch.optim.Adam(groups, lr=lr), TrialHistory()
    # As in the product's own fits. Without it this loop would be slower still.
    torch.set_flush_denormal(True)
    for epoch in range(training.max_epochs):
        total = 0.0
        for batch in batches.batches(epoch):
            optimiser.zero_grad()
            loss = method.risk(batch, epoch).sum()
            loss.backward()
            optimiser.step()
            total += loss.item()
        row = {"epoch": epoch, "train/loss": total, "val/log_loss": 0.0, "lr": lr}
        progress.record(row, training, batches.steps, epoch >= method.warm_up)
        if progress.done:
            break
    assert data.test is not None
    with torch.no_grad():
        validation, test = (
            method.backbone(as_tensor(codes))[:, 0].sigmoid().numpy().astype(np.float64)
            for codes in (data.validation.codes(), data.test.codes[:, : len(data.encoder.fields)])
        )
    return validation, test, len(progress.curves)
