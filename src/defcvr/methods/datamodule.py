"""Batches by slicing arrays, which is hundreds of times cheaper than a DataLoader's row by row."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from pytorch_lightning import LightningDataModule

from defcvr.data.dataset import Dataset, Unobserved
from defcvr.data.table import Index, Table
from defcvr.recipe import Training
from defcvr.stacking import Batch
from defcvr.stacking.batch import as_tensor


class CVRDataModule(LightningDataModule):
    """Serves any `Dataset`, ratings or clicks.

    An epoch's batches follow from the seed and the epoch's number alone, so a resumed fit sees
    what an unbroken one would. With several processes, each reads its own share of every batch.

    Attributes:
        epoch: The epoch to serve next.
        parts: Epochs in one pass over the rows.
    """

    def __init__(
        self, data: Dataset, table: Table, training: Training, seed: int, unobserved: bool
    ) -> None:
        super().__init__()
        self.data, self.table, self.seed, self.epoch = data, table, seed, 0
        self.unobserved: Unobserved | None = data.unobserved if unobserved else None
        self.parts = math.ceil(len(table) / training.epoch_rows)
        size = max(training.batch_size_for(len(table)), 2 * training.devices * training.num_nodes)
        self.steps = math.ceil(len(table) / self.parts / size)
        self._shuffled: tuple[int, Index] | None = None

    def train_dataloader(self) -> "_Epochs":
        return _Epochs(self)

    def batches(self) -> Iterator[tuple[Batch, int]]:
        epoch = self.epoch
        rank, ranks = (
            (self.trainer.global_rank, self.trainer.world_size) if self.trainer else (0, 1)
        )
        random = np.random.default_rng([self.seed, epoch, rank, 1])
        for rows in np.array_split(self._rows(epoch), self.steps):
            # In order, the rows are read from memory or disk much faster.
            batch = Batch.of(self.table, np.sort(rows[rank::ranks]))
            if self.unobserved:
                batch.unobserved = as_tensor(self.unobserved.sample(random, len(batch.codes)))
            yield batch, epoch

    def _rows(self, epoch: int) -> Index:
        sweep, part = divmod(epoch, self.parts)
        if self._shuffled is None or self._shuffled[0] != sweep:
            self._shuffled = (
                sweep,
                np.random.default_rng([self.seed, sweep]).permutation(len(self.table)),
            )
        return np.array_split(self._shuffled[1], self.parts)[part]

    def validation_batches(self, size: int) -> list[Batch]:
        """The validation rows, weighted to stand for the population, with weights summing to 1."""
        table = self.data.validation
        weight = table.population_weight()
        weight = np.ones(len(table)) if weight is None else weight
        table = replace(table, weight=(weight / weight.sum()).astype(np.float32))
        table = table.with_columns(arrived=self.data.curve.arrived(table.elapsed))
        return [Batch.of(table, slice(start, start + size)) for start in range(0, len(table), size)]


class _Epochs:
    def __init__(self, module: CVRDataModule) -> None:
        self._module = module

    def __len__(self) -> int:
        return self._module.steps

    def __iter__(self) -> Iterator[tuple[Batch, int]]:
        return self._module.batches()
