"""The usual training loop: one model at a time, stock Adam. Its losses are the product's."""

import time
from dataclasses import dataclass

import torch

from defcvr.config.recipe import Recipe
from defcvr.config.trial import Trial
from defcvr.data.dataset import Dataset
from defcvr.data.table import Floats
from defcvr.methods import CVRDataModule, Method


@dataclass(frozen=True)
class Epoch:
    """The loop after an epoch: the time so far, the validation log loss, the test predictions."""

    seconds: float
    score: float
    cvr: Floats


def plain_fit(
    recipe: Recipe, data: Dataset, trial: Trial, batch_size: int, epochs: int
) -> list[Epoch]:
    """The clock stops while the loop validates and predicts. The product's never does."""
    start = time.perf_counter()
    method = Method.for_data(recipe, data, [trial])
    batches = CVRDataModule(data, seed=trial.seed, batch_size=batch_size)
    method.prepare_for(batches)
    groups = [
        {"params": [p], "weight_decay": decay.item()} for p, decay in method.stack.decays.items()
    ]
    optimiser = torch.optim.Adam(groups, lr=method.stack.trials[0].lr or 0)
    # As in the product's own fits. Without it this loop would be slower still.
    torch.set_flush_denormal(True)
    history, seconds = [], 0.0
    for epoch in range(epochs):
        for batch in batches.batches(epoch):
            optimiser.zero_grad()
            method.risk(batch, epoch).sum().backward()
            optimiser.step()
        seconds += time.perf_counter() - start
        history.append(Epoch(seconds, *_scored(method, batches)))
        start = time.perf_counter()
    return history


@torch.no_grad()
def _scored(method: Method, batches: CVRDataModule) -> tuple[float, Floats]:
    losses = [method.validation_loss(batch) * batch.weight for batch in batches.val_dataloader()]
    logits = [method(batch["codes"])[:, 0] for batch in batches.test_dataloader()]
    return torch.cat(losses).mean().item(), torch.cat(logits).double().sigmoid().numpy()
