"""Batches by slicing arrays, which is hundreds of times cheaper than a DataLoader's row by row."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from pytorch_lightning import LightningDataModule
from torch import Tensor

from defcvr.config.settings import Count, Natural, checked
from defcvr.config.trainer import MANY_STEPS, usual_batch_size
from defcvr.data.dataset import Dataset, Source
from defcvr.data.table import Index, Table
from defcvr.errors import DefcvrError
from defcvr.stacking import Batch
from defcvr.stacking.batch import as_tensor

_HELD_CODES = 20_000_000
"""Batches are kept from one epoch to the next up to this many codes, which take 160 MB."""


class CVRDataModule(LightningDataModule):
    """Serves ratings or clicks to a `Method`, which says in its `setup` what rows it trains on.

    An epoch's batches follow from the seed and the epoch's number alone, so a resumed fit sees
    what an unbroken one would. With several processes, each reads its own share of every training
    batch, and all of the validation and test rows.

    Args:
        data: A source such as `LogSource(...)`, or a `Dataset` that one has loaded.
        seed: Draws the split and the batches.
        batch_size: Over all processes. By default it grows with the square root of the rows.
        epoch_rows: If given, a longer pass over the rows counts as several epochs.
    """

    def __init__(
        self,
        data: Source | Dataset,
        *,
        seed: Natural = 0,
        batch_size: Count | None = None,
        epoch_rows: Count | None = None,
    ) -> None:
        super().__init__()
        settings = {"seed": seed, "batch_size": batch_size, "epoch_rows": epoch_rows}
        checked(CVRDataModule.__init__, settings, "")
        self.data = data if isinstance(data, Dataset) else data.load(seed)
        self.seed, self.batch_size, self.epoch_rows = seed, batch_size, epoch_rows
        self.scoring_rows, self.whole_epochs = 4096, False
        self.train_on(self.data.train, unobserved=False)

    def train_on(self, table: Table, unobserved: bool) -> None:
        """Serves these rows from now on and, if `unobserved`, a sample of those beside them."""
        self.table, self._unobserved = table, self.data.unobserved if unobserved else None
        self._shuffled: tuple[int, Index] | None = None
        self._held: list[Batch] = []

    @property
    def epochs_per_pass(self) -> int:
        return math.ceil(len(self.table) / (self.epoch_rows or len(self.table)))

    @property
    def batch_rows(self) -> int:
        """Every process gets two rows at least, as batch normalisation needs."""
        size = self.batch_size or usual_batch_size(len(self.table))
        return min(max(size, 2 * self._rank_and_processes()[1]), len(self.table))

    @property
    def steps(self) -> int:
        """In an epoch."""
        return math.ceil(len(self.table) / self.epochs_per_pass / self.batch_rows)

    def _rank_and_processes(self) -> tuple[int, int]:
        return (self.trainer.global_rank, self.trainer.world_size) if self.trainer else (0, 1)

    def train_dataloader(self) -> "_Loader":
        def epoch() -> Iterator[Batch]:
            return self.batches(self.trainer.current_epoch if self.trainer else 0)

        return (
            _Loader(1, lambda: iter([epoch()])) if self.whole_epochs else _Loader(self.steps, epoch)
        )

    def batches(self, epoch: int) -> Iterator[Batch]:
        large = (
            self.epochs_per_pass > 1 or self.table.store.shape[1] * len(self.table) > _HELD_CODES
        )
        if large or self.steps < MANY_STEPS:  # A few batches that never change fit worse.
            batches = self._gather(epoch)
        else:  # Gathering rows costs as much as a small model's step, so it is done once.
            self._held = self._held or list(self._gather(0))
            order = np.random.default_rng([self.seed, epoch]).permutation(self.steps)
            batches = (self._held[place] for place in order)
        random = np.random.default_rng([self.seed, epoch, self._rank_and_processes()[0], 1])
        for batch in batches:
            if self._unobserved:
                # Their losses are imputed, and vary less than the observed ones: fewer will do.
                codes = self._unobserved.sample(random, len(batch.codes) // 2 + 1)
                batch = replace(batch, unobserved=as_tensor(codes))
            yield batch

    def _gather(self, epoch: int) -> Iterator[Batch]:
        """This process's share of each batch of the epoch."""
        rank, processes = self._rank_and_processes()
        number, part = divmod(epoch, self.epochs_per_pass)
        if self._shuffled is None or self._shuffled[0] != number:
            order = np.arange(len(self.table), dtype=np.uint32)
            np.random.default_rng([self.seed, number]).shuffle(order)
            self._shuffled = number, order
        in_epoch = np.array_split(self._shuffled[1], self.epochs_per_pass)[part]
        # In order, the rows are read from memory or disk much faster.
        batches = [np.sort(rows[rank::processes]) for rows in np.array_split(in_epoch, self.steps)]
        for gathered in self.table.gathered(batches):
            yield Batch.of(gathered)

    def val_dataloader(self) -> "_Loader":
        """The validation rows, weighted to stand for the population."""
        table = self.data.validation
        weight = table.population_weight()
        weight = np.ones(len(table)) if weight is None else weight / weight.mean()
        table = replace(table, weight=weight.astype(np.float32))
        table = table.with_columns(arrived=self.data.curve.arrived(table.elapsed))
        batches = [Batch.of(table, rows) for rows in self._slices(len(table))]
        return _Loader(len(batches), lambda: iter(batches))

    def test_dataloader(self) -> "_Loader":
        if (test := self.data.test) is None:
            raise DefcvrError(
                "This data has no test rows. Set as_of more than one window before the log ends."
            )
        columns = {"label": test.label, "weight": test.weight, "user": test.user}
        fields = self.data.train.store.shape[1]

        def batch(rows: slice) -> dict[str, Tensor]:
            known = {
                n: torch.tensor(values[rows]) for n, values in columns.items() if values is not None
            }
            return {"codes": as_tensor(test.codes[rows, :fields]), **known}

        slices = self._slices(len(test.label))
        return _Loader(len(slices), lambda: map(batch, slices))

    predict_dataloader = test_dataloader

    def transfer_batch_to_device(
        self, batch: Any, device: torch.device, dataloader_idx: int
    ) -> Any:
        # The stock transfer deep-copies a dataclass even when there is nowhere to move it.
        if device.type == "cpu":
            return batch
        if isinstance(batch, Iterator):  # A whole epoch, which moves batch by batch.
            return (self.transfer_batch_to_device(each, device, dataloader_idx) for each in batch)
        return super().transfer_batch_to_device(batch, device, dataloader_idx)

    def _slices(self, rows: int) -> list[slice]:
        return [slice(at, at + self.scoring_rows) for at in range(0, rows, self.scoring_rows)]


@dataclass(frozen=True)
class _Loader:
    """All that Lightning asks of a data loader."""

    length: int
    batches: Callable[[], Iterator[object]]

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[object]:
        yield from self.batches()  # Not before the first batch is asked for: a resume comes first.
