"""`Events` and a `Snapshot` of the rows that an engine has drawn from a log."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pyarrow as pa

from defcvr.data.distributed.engine import Engine
from defcvr.data.distributed.joining import Joined
from defcvr.data.distributed.sampling import Pool, Sample, pooled, sample
from defcvr.data.distributed.spark import short_errors
from defcvr.data.distributed.tables import ORDER, ROW_BITS, Tables, number_column
from defcvr.data.io.inputs import BATCH, Input, joined
from defcvr.data.io.options import ParseOptions
from defcvr.data.pipeline import relational
from defcvr.data.pipeline.cache import CacheEntry
from defcvr.data.pipeline.events import COUNTED, Events
from defcvr.data.pipeline.filters import having, text_column
from defcvr.data.pipeline.layout import ColumnRoles
from defcvr.data.pipeline.relational import Frame
from defcvr.data.pipeline.snapshot import Snapshot, SnapshotSettings
from defcvr.data.table import Codes, ExtraCodes, Flags, Index, Table
from defcvr.data.times import DAY, NEVER, TICKS, Micros, TimeAxis
from defcvr.data.weights import thinning_noise
from defcvr.errors import DefcvrError, counted


class Population:
    """All of a log's clicks, on its engine. Nothing is computed until it is asked for.

    Args:
        tables: Reads the log.
        engine: Gives an engine that is to keep only this object's frames.
        observed: As in `pooled`.
    """

    def __init__(
        self,
        tables: Callable[[], Tables],
        engine: Callable[[], Engine],
        settings: Callable[[TimeAxis], SnapshotSettings],
        observed: int = NEVER,
    ) -> None:
        self.tables, self._engine, self._settings = tables, engine, settings
        self._observed = observed

    @cached_property
    def settings(self) -> SnapshotSettings:
        return self._settings(self.tables().axis)

    @cached_property
    def joined(self) -> Joined:
        return Joined(self.tables(), self.settings, self._engine())

    @cached_property
    def clicks(self) -> Frame:
        return pooled(self.tables(), self.joined.clicks, self.settings, self._observed)


class SampledEvents(Events):
    """The conversions are attributed already, and each click has its first one only.

    Args:
        budget, by: Those of `sample`.

    Attributes:
        copies: How many rows of the log each stands for.
        classes: Those of `pooled`.
        step, exact_by, latest: The `step`, `by` and `latest` of the `Sample`.
        chosen: How many rows of the log `where` has kept.
    """

    def __init__(
        self,
        inputs: Callable[[], tuple[list[Input], list[Input]]],
        roles: ColumnRoles,
        options: ParseOptions,
        cache_key: tuple[Any, ...] | None,
        population: Population,
        budget: int,
        by: Sequence[str],
    ) -> None:
        self.population, self._budget, self._by = population, budget, by
        super().__init__(inputs, roles, options, cache_key)
        self.copies: Index = self._entry.array("copies", np.int64)
        self.latest: Micros = self._entry.array("latest", np.int64)
        self.classes: Index = self._entry.array("class", np.int64)
        self.step: int | None = self._summary["step"]
        self.exact_by: list[str] = self._summary["by"]
        self.chosen: int = self._summary["chosen"]
        if self.step:
            self.roles = replace(self.roles, weight=roles.weight or COUNTED)

    def count(self, rows: Index | Flags | None = None) -> int:
        return int(self._summary["rows"] if rows is None else self.copies[rows].sum())

    def _further(self, name: str) -> pa.ChunkedArray:
        self._inputs()[0][0].find(name)
        raise DefcvrError(f"A sampled log holds only the columns in use. Make '{name}' a feature.")

    @short_errors()
    def _fill(self, entry: CacheEntry, roles: ColumnRoles) -> None:
        tables, where = self.population.tables(), self.population.settings.where
        drawn = sample(tables, self.population.clicks, self._budget, self._by)
        rows, layout = drawn.rows, tables.layout
        part, number = np.divmod(np.asarray(rows["row"]), 2**ROW_BITS)
        entry.put_table("clicks", _clicks(drawn, number, tables))
        for name, column in ("click_time", "time"), ("repeated", "repeated"), ("class", "class"):
            entry.put_array(name, [np.asarray(rows[column])])
        entry.put_array("lone_refunds", [np.flatnonzero(rows["lone_refund"]).astype(np.int64)])
        entry.put_array("copies", [drawn.copies])
        entry.put_array("latest", [drawn.latest])
        orders = {role: np.asarray(rows[ORDER + role]) for role in ("time", *layout.roles.outcomes)}
        converted = np.flatnonzero(orders["time"] != NEVER)
        found = pa.table({"row": converted} | {n: each[converted] for n, each in orders.items()})
        entry.put_table("conversions", [found])
        entry.put_table("unmatched", [found.drop_columns("row")[:0]])
        sizes: Counter[str] = Counter()
        for at, label in tables.labels.items():
            sizes[label] += int(np.diff(np.searchsorted(part, [at, at + 1]))[0])
        summary = {
            "input_sizes": sizes,
            "integer_types": tables.integer_types,
            "conventions": asdict(tables.reader.found),
            "zone": tables.axis.zone,
            "first": tables.axis.first,
            "step": drawn.step,
            "by": drawn.by,
            "rows": tables.size,
            "chosen": relational.count(tables.rows.filter(having(where))) if where else tables.size,
        }
        entry.put_json("summary", summary | layout.summary(self.population.joined.left_out))


def _clicks(drawn: Sample, number: Index, tables: Tables) -> Iterator[pa.RecordBatch]:
    """In the columns of `Events`."""
    roles = tables.layout.roles
    for start in range(0, len(number), BATCH):
        rows, part = joined(drawn.rows.slice(start, BATCH)), slice(start, start + BATCH)
        columns = {"number": number[part].astype(np.uint32), "clicked": rows["clicked"]}
        for name in tables.layout.texts:
            columns[f"text:{name}"] = rows[text_column(name)]
        for name in roles.numbers:
            columns[f"number:{name}"] = rows[number_column(name)].fill_null(np.nan)
        if drawn.step:
            own = np.asarray(columns[f"number:{roles.weight}"]) if roles.weight else 1.0
            # An empty weight stays empty, as it is a fault.
            columns[f"number:{roles.weight or COUNTED}"] = drawn.weight[part] + 0 * own
        yield pa.record_batch(columns)


class SampledSnapshot(Snapshot):
    """Where the sample would only estimate something that the engine can count, it asks that."""

    events: SampledEvents

    def __init__(self, events: SampledEvents, settings: SnapshotSettings) -> None:
        super().__init__(events, settings)
        self.matching = events.chosen
        self.is_thinned = bool((events.copies[self.train] > 1).any())
        if events.step:
            self.notes.append(self._describe())

    def _attributed(self, events: Events) -> Events:
        return events

    def _latest_time(self, click: Micros, conversion: Micros) -> int:
        drawn, latest = super()._latest_time(click, conversion), self.events.latest
        return int(latest.max(where=latest < (drawn // DAY + 1) * DAY, initial=drawn))

    def _describe(self) -> str:
        events, seen = self.events, self.train[self.converted]
        if not self.is_thinned:
            return "Every click to train on is used. The other rows are a weighted sample."
        conversions = f"all {counted(len(seen), 'conversion')}"
        if events.count(seen) > len(seen):
            conversions = f"{len(seen):,} of the {counted(events.count(seen), 'conversion')}"
        exact = " and ".join([TICKS[events.step or DAY], *(f"'{n}'" for n in events.exact_by)])
        return (
            f"Sampled {len(self.train):,} of {counted(events.count(self.train), 'click')}, with "
            f"{conversions} first. Weights keep the counts exact by {exact}. "
            "dataset.max_rows sets the size."
        )

    def train_table(self, codes: Codes, extra: ExtraCodes | None = None) -> Table:
        table, copies = super().train_table(codes, extra), self.events.copies[self.train]
        if not self.is_thinned or self.converted.all() or not self.converted.any():
            return table
        rate = np.average(self.converted, weights=table.weight)
        steps = copies[self.converted].mean(), copies[~self.converted].mean()
        return replace(table, noise=thinning_noise(rate, *steps))

    def all_clicks(self, classes: Sequence[int]) -> Frame:
        """Those of the engine that are in these classes, and in the training period."""
        rows = self.events.population.clicks.filter(nw.col("class").is_in(classes))
        time = nw.col("wall" if self.grid.tick == DAY else "time")
        start = self.observed - period if (period := self.settings.train_period) else -NEVER
        return rows.filter(time >= start, time < self.cutoff)

    @short_errors()
    def value_counts(self, name: str, most: int) -> tuple[list[str], np.ndarray]:
        if not self.is_thinned:
            return super().value_counts(name, most)
        pools = Pool.TRAIN, Pool.UNCLICKED
        rows = self.all_clicks([2 * pool + converted for pool in pools for converted in (0, 1)])
        counts = relational.value_counts(rows, text_column(name), "weight")
        return relational.listed(counts.head(most))
