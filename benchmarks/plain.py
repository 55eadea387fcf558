"""The usual training loop: one model, small batches, stock Adam. Its losses are the product's."""

import numpy as np
import torch

from defcvr.config import presets
from defcvr.config.trainer import TrainerConfig
from defcvr.config.trial import Trial
from defcvr.data.dataset import Dataset
from defcvr.data.table import Floats
from defcvr.methods.datamodule import CVRDataModule
from defcvr.methods.fitting import build
from defcvr.methods.stopping import Progress
from defcvr.stacking import Embedding
from defcvr.stacking.batch import as_tensor


def plain_fit(
    config: dict[str, object], data: Dataset, trial: Trial, batch_size: int, epochs: int | None
) -> tuple[Floats, Floats, int]:
    """Validation and test predictions, and the epochs run. None stops by the paper's rule."""
    stopping = "none" if epochs else "paper"
    training = TrainerConfig(batch_size=batch_size, max_epochs=epochs or 1000, stopping=stopping)
    method = build(presets.Recipe.of(config), data, [trial], training)
    for layer in method.modules():
        if isinstance(layer, Embedding):
            layer.sparse = False
    table = method.prepare(data)
    batches = CVRDataModule(data, table, training, trial.seed, method.samples_unobserved)
    groups = [
        {"params": [p], "weight_decay": decay.item()} for p, decay in method.stack.decays.items()
    ]
    lr = method.stack.trials[0].lr or 0
    optimiser, progress = torch.optim.Adam(groups, lr=lr), Progress()
    # As in the product's own fits. Without it this loop would be slower still.
    torch.set_flush_denormal(True)
    while not progress.done:
        total = 0.0
        for batch, epoch in batches.batches():
            optimiser.zero_grad()
            loss = method.risk(batch, epoch).sum()
            loss.backward()
            optimiser.step()
            total += loss.item()
        progress.judge(training, total, 0.0, lr, method.warm_up)
        batches.epoch += 1
    assert data.test is not None
    with torch.no_grad():
        validation, test = (
            method.backbone(as_tensor(codes))[:, 0].sigmoid().numpy().astype(np.float64)
            for codes in (data.validation.codes(), data.test.codes)
        )
    return validation, test, batches.epoch
