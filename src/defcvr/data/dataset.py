"""A data set ready for training, and the contract of the settings that load one."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Protocol, Self

import numpy as np
import pyarrow as pa

from defcvr.config.settings import Settings
from defcvr.data.curve import DelayCurve, estimate_curve
from defcvr.data.encoder import Encoder
from defcvr.data.table import Clock, Codes, Flags, Floats, Index, Score, Table
from defcvr.data.weights import sampling_noise, thinning_noise


class Unobserved(Protocol):
    """The rows that could have been observed and were not: unrated pairs, unclicked displays."""

    @property
    def share(self) -> float:
        """Their share of the whole population."""

    def sample(self, random: np.random.Generator, count: int) -> Codes:
        """The codes of `count` of them, drawn uniformly with replacement."""


@dataclass(frozen=True)
class Holdout:
    """The test rows, with final labels. Only scoring reads them.

    Attributes:
        codes: Wide, as a `Predictor` reads them.
        identity: The source's own columns that say which row this is.
        user: Groups for the ranking metrics, numbered from 0.
        top_k: K of the ranking metrics.
        true_cvr: Known for simulated data only.
    """

    codes: Codes
    label: Flags
    identity: pa.Table
    weight: Floats | None = None
    user: Index | None = None
    top_k: int = 10
    true_cvr: Floats | None = None

    def apply(self, score: Score) -> Floats:
        """`score(codes)`, without holding the codes of all rows at once."""
        return Table.final(self.codes, self.label).apply(score)


@dataclass(frozen=True)
class Orders:
    """The conversions known at the cut-off, with their values and the refunds known by then.

    Amounts are those of one conversion, whatever its row's weight.

    Attributes:
        table: The clicks that have converted.
        value: NaN where the log gives none.
        refund: What has been paid back; 0 if nothing has.
        refund_delay: From the order to its refund, in days; NaN where none has been seen.
        age: From the order to the end of observation, in days.
        refund_clock: None if the log has no refunds.
    """

    table: Table
    value: Floats
    refund: Floats
    refund_delay: Floats
    age: Floats
    refund_clock: Clock | None


@dataclass(frozen=True)
class Dataset:
    """One seed's draw of a source.

    Attributes:
        train: Censored at the cut-off.
        validation: A random sample of the population with final labels if `unbiased_validation`;
            otherwise held-out rows of the same kind as `train`.
        eventual: The training rows' final labels, if known. Only the oracle may train on them.
        earlier: A sample of the clicks before a short training period. They show the long delays.
        orders: Those of the training and the validation rows, if the log has values.
        facts: Figures for `metrics.json`, such as `train/mislabel_ratio`.
        notes: Sentences for the user on what was read and what was set aside.
        provenance: What a stored model keeps about its data, in JSON's types: under `reading`,
            how the files were read, so that new ones are read alike; under `cutoff`, a log's
            cut-off as a value for `as_of`.
    """

    encoder: Encoder
    clock: Clock
    train: Table
    validation: Table
    test: Holdout | None = None
    unbiased_validation: bool = False
    unobserved: Unobserved | None = None
    eventual: Flags | None = None
    facts: dict[str, float] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    earlier: Table | None = None
    provenance: dict[str, Any] = field(default_factory=dict)
    orders: Orders | None = None

    @cached_property
    def curve(self) -> DelayCurve:
        """The delay distribution of the training rows, without regard to features."""
        train = self.train
        return estimate_curve(train.delay, train.elapsed, self.clock, train.weight)

    def sampled(self, most: int) -> "Dataset":
        """The same data with at most this many training rows, the same ones every time."""
        if len(self.train) <= most:
            return self
        rows, factor = _conversions_first(self.train, most)
        train = self.train.take(rows)
        if factor > 1:
            weight = np.where(train.converted, 1, factor).astype(np.float32)
            noise = sampling_noise(self.train) * thinning_noise(
                self.train.converted.mean(), 1, factor
            )
            weight *= 1 if train.weight is None else train.weight
            train = replace(train, weight=weight, noise=noise)
        eventual = None if self.eventual is None else self.eventual[rows]
        return replace(self, train=train, eventual=eventual)

    def with_validation_in_training(self) -> "Dataset":
        """For a last fit, once the validation rows have done their job."""
        return replace(self, train=self.train.joined(self.validation), eventual=None)


def _conversions_first(table: Table, most: int) -> tuple[Index, float]:
    """The positions of `most` rows, and how many times rarer the unconverted ones are among them.

    Rare conversions hold nearly all the evidence, so they get up to a third of the rows. Weights
    add noise, so a plain sample is taken unless that gives three times as many.
    """
    converted = np.flatnonzero(table.converted)
    kept = min(len(converted), most // 3)
    if kept <= 3 * most * len(converted) / len(table):
        return table.sample(most), 1.0
    random, waiting = np.random.default_rng(0), np.flatnonzero(~table.converted)
    parts = random.choice(converted, kept, False), random.choice(waiting, most - kept, False)
    return np.sort(np.concatenate(parts)), len(waiting) / (most - kept) * kept / len(converted)


class Loader(Protocol):
    """An opened source."""

    def load(self, seed: int) -> Dataset:
        """`seed` draws the split and any simulated delays."""


@dataclass
class Source(Settings, ABC):
    """The settings of a `dataset=` option."""

    prefix: ClassVar[str] = "dataset."
    credit: ClassVar[str] = ""
    """Whose data this is, or that it is synthetic; reports print it."""
    name: str = ""

    @abstractmethod
    def open(self, previous: Loader | None = None) -> Loader:
        """Reads or simulates the data, and returns what holds it.

        Args:
            previous: What another source opened. If that read the same log, it is not read again.
        """

    def replace(self, **settings: Any) -> Self:
        """A copy with other settings."""
        return replace(self, **settings)

    def load(self, seed: int) -> Dataset:
        """One draw, for which the data is read anew. For several, keep what `open` returns."""
        return self.open().load(seed)

    def paths(self) -> list[Path]:
        """The files on this machine that this source reads, if they could bear an output's name."""
        return []

    def stamp(self) -> str:
        """Text that changes whenever the files behind this source do."""
        return ""
