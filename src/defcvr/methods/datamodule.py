"""Batches by slicing arrays, which is hundreds of times cheaper than a DataLoader's row by row."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from pytorch_lightning import LightningDataModule

from defcvr.config.trainer import MANY_STEPS, TrainerConfig
from defcvr.data.dataset import Dataset, Unobserved
from defcvr.data.table import Index, Table
from defcvr.stacking import Batch
from defcvr.stacking.batch import as_tensor

_HELD_CODES = 20_000_000


class CVRDataModule(LightningDataModule):
    """Serves any `Dataset`, ratings or clicks.

    An epoch's batches follow from the seed and the epoch's number alone, so a resumed fit sees
    what an unbroken one would. With several processes, each reads its own share of every batch.

    Attributes:
        epoch: The epoch to serve next.
        parts: Epochs in one pass over the rows.
    """

    def __init__(
        self, data: Dataset, table: Table, training: TrainerConfig, seed: int, unobserved: bool
    ) -> None:
        super().__init__()
        self.data, self.table, self.seed, self.epoch = data, table, seed, 0
        self.unobserved: Unobserved | None = data.unobserved if unobserved else None
        self.parts = math.ceil(len(table) / training.epoch_rows)
        size = max(training.batch_size_for(len(table)), 2 * training.devices * training.num_nodes)
        self.steps = math.ceil(len(table) / self.parts / size)
        self._shuffled: tuple[int, Index] | None = None
        self._held: list[Batch] = []

    def train_dataloader(self) -> "_Epochs":
        return _Epochs(self)

    def batches(self) -> Iterator[tuple[Batch, int]]:
        epoch, rank = self.epoch, self.trainer.global_rank if self.trainer else 0
        large = self.parts > 1 or len(self.table) * self.table.store.shape[1] > _HELD_CODES
        if large or self.steps < MANY_STEPS:  # A few batches that never change fit worse.
            batches = self._cut(epoch)
        else:  # Gathering rows costs as much as a small model's step, so it is done once.
            self._held = self._held or list(self._cut(0))
            order = np.random.default_rng([self.seed, epoch]).permutation(self.steps)
            batches = (self._held[place] for place in order)
        random = np.random.default_rng([self.seed, epoch, rank, 1])
        for batch in batches:
            if self.unobserved:
                # Their losses are imputed, and vary less than the observed ones: fewer will do.
                codes = self.unobserved.sample(random, len(batch.codes) // 2 + 1)
                yield replace(batch, unobserved=as_tensor(codes)), epoch
            else:
                yield batch, epoch

    def _cut(self, epoch: int) -> Iterator[Batch]:
        """This process's share of each batch of the epoch."""
        rank, ranks = (
            (self.trainer.global_rank, self.trainer.world_size) if self.trainer else (0, 1)
        )
        sweep, part = divmod(epoch, self.parts)
        if self._shuffled is None or self._shuffled[0] != sweep:
            order = np.arange(len(self.table), dtype=np.uint32)
            np.random.default_rng([self.seed, sweep]).shuffle(order)
            self._shuffled = sweep, order
        for rows in np.array_split(np.array_split(self._shuffled[1], self.parts)[part], self.steps):
            # In order, the rows are read from memory or disk much faster.
            yield Batch.of(self.table, np.sort(rows[rank::ranks]).astype(np.intp))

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
