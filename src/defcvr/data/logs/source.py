"""What all click logs share, whether they come from files, frames or the simulator."""

import copy
import dataclasses
import os
import re
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import date, timedelta
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import AfterValidator, Field

from defcvr.config.settings import Count, Share, one_of
from defcvr.data.dataset import Dataset, Holdout, Source
from defcvr.data.encoder import Categorical, Encoder, Numeric
from defcvr.data.io.cells import as_text
from defcvr.data.io.inputs import Part
from defcvr.data.io.writing import writing
from defcvr.data.logs import features
from defcvr.data.logs.cut import Cut, Plan, counted
from defcvr.data.logs.notes import describe, describe_test
from defcvr.data.logs.parsed import Layout, Log, factorize, parse, parse_column
from defcvr.data.logs.shelf import Shelf, digest, shelved
from defcvr.data.logs.split import split
from defcvr.data.logs.views import EMPTY, Groups, Span
from defcvr.data.table import Codes, Flags, Floats, Index, Table
from defcvr.data.times import DAY, duration, from_days, unit
from defcvr.data.weights import click_counts
from defcvr.errors import DefcvrError, suggest
from defcvr.system.progress import progress

T = TypeVar("T")


def accepted_by(parse: Callable[[str], object]) -> AfterValidator:
    """Restricts an optional text setting to what `parse` takes without a ValueError."""

    def check(text: str | None) -> str | None:
        if text is not None:
            parse(text)
        return text

    return AfterValidator(check)


def as_setting(value: Any) -> Any:
    """A time, a length of time or a path as text. Anything else stays as it is."""
    if isinstance(value, timedelta):
        return f"{value.total_seconds():f}s"
    return str(value) if isinstance(value, date | os.PathLike | np.datetime64) else value


@dataclass(frozen=True)
class _Unclicked:
    codes: Codes
    share: float

    def sample(self, random: np.random.Generator, count: int) -> Codes:
        return self.codes.take(random.integers(len(self.codes), size=count), 0)


@dataclass
class ClickSource(Source):
    """The settings that every click log has; docs/logs.md describes them."""

    as_of: str | None = None
    window: Annotated[str, accepted_by(duration)] = "30d"
    train_period: Annotated[str | None, accepted_by(duration)] = None
    test_period: Annotated[str | None, accepted_by(duration)] = None
    observed_until: str | None = None
    where: dict[str, str] = field(default_factory=dict)
    negative_delay: Annotated[str, one_of("error", "drop", "clip")] = "error"
    validation: Share = 0.1
    min_count: Count = 5
    max_values: Count = 1_000_000
    bins: Annotated[int, Field(ge=2, le=10_000)] = 16
    crosses: bool = False
    hash_bits: Annotated[int, Field(ge=4, le=28)] = 22
    cache: bool = True

    def __post_init__(self) -> None:
        vars(self).update({name: as_setting(value) for name, value in vars(self).items()})
        super().__post_init__()

    @staticmethod
    def required(source: Source, task: str) -> "ClickSource":
        """`source`, which must be a click log for `task`."""
        if not isinstance(source, ClickSource):
            raise DefcvrError(
                f"{task} needs a click log, and dataset={source.name} has no times. "
                "Use dataset=log, dataset=criteo or dataset=synthetic_log."
            )
        return source

    @abstractmethod
    def layout(self) -> Layout:
        """What the log's columns mean."""

    @abstractmethod
    def _parts(self, wanted: list[str]) -> tuple[list[Part], list[Part]]:
        """Where the clicks are, and the conversions if they are apart."""

    @abstractmethod
    def _on_disk(self) -> bool:
        """Whether what is read goes into the cache."""

    def paths(self) -> list[Path]:
        """The files that this source reads."""
        return []

    def hints(self) -> dict[str, Any]:
        """What a stored model keeps, so that `streams` reads new files as these were read."""
        return dataclasses.asdict(self.layout().spelling) | {"conventions": {}}

    def replace(self, **settings: Any) -> Self:
        """A copy with other settings. Unlike `dataclasses.replace`, it keeps what was read."""
        fields = {f.name: getattr(self, f.name) for f in dataclasses.fields(self)}
        changed = copy.copy(self)
        vars(changed).update(vars(self.of(fields | settings)), _memo=self._memo)
        return changed

    def at(self, day: float, test_days: float | None = None) -> Self:
        """This source cut at `day` on the axis of `span`, and tested on the `test_days` after."""
        period = self.test_period if test_days is None else f"{test_days:.9f}d"
        return self.replace(as_of=self.log().axis.setting(from_days(day)), test_period=period)

    @cached_property
    def _memo(self) -> dict[str, tuple[str, Any]]:
        return {}

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_memo"}

    def _latest(self, kind: str, key: str, make: Callable[[], T]) -> T:
        """Keeps the latest result of each kind, for this source and those derived from it."""
        if self._memo.get(kind, ("",))[0] != key:
            self._memo.pop(kind, None)
            self._memo[kind] = key, make()
        return self._memo[kind][1]

    def _shelved(self, key: str, fill: Callable[[Shelf], None]) -> Shelf:
        return shelved(key if self.cache and self._on_disk() else None, fill)

    def _key(self, *settings: Any) -> str:
        return digest((self.name, self.stamp(), self.layout(), settings))

    def log(self) -> Log:
        """Every row, parsed once for all cut-offs."""
        layout, key = self.layout(), self._key()

        def fill(shelf: Shelf) -> None:
            parse(shelf, layout, *self._parts(layout.names))

        return self._latest("log", key, lambda: Log(self._shelved(key, fill), layout))

    def _column(self, name: str) -> tuple[Codes, pa.Array]:
        """Any column of the clicks, factorized."""
        log, key = self.log(), self._key(name)
        if name in log.layout.texts:
            return factorize(log.text(name))

        def fill(shelf: Shelf) -> None:
            parse_column(shelf, name, log.layout.spelling, self._parts(log.layout.names)[0])

        shelf = self._latest(f"column:{name}", key, lambda: self._shelved(key, fill))
        return factorize(shelf.table("rows")["text"])

    def _chosen(self) -> Flags | None:
        chosen = None
        for name, value in self.where.items():
            codes, values = self._column(name)
            wanted = as_text(pa.array([value]))[0].as_py()
            code = (
                -1 if value == EMPTY else pc.index(values, pa.scalar(wanted, pa.string())).as_py()
            )
            if code < 0 and value != EMPTY:
                options = features.by_frequency(codes, values)[0][:20].to_pylist()
                raise DefcvrError(f"No row has {name}={value}. {suggest(value, options)}")
            chosen = (codes == code) if chosen is None else chosen & (codes == code)
        return chosen

    def _plan(self, log: Log) -> Plan:
        lengths = {}
        for name in ("window", "train_period", "test_period"):
            if (text := getattr(self, name)) is not None:
                time_unit = log.axis.time_unit
                if time_unit and unit(time_unit) != DAY and not re.search("[A-Za-z]", text):
                    raise DefcvrError(f"dataset.{name}={text} needs a unit: {text}d or {text}s.")
                lengths[name] = duration(text)
        moments = {
            name: log.axis.parse(self.prefix + name, text)
            for name in ("as_of", "observed_until")
            if (text := getattr(self, name)) is not None
        }
        values: dict[str, Any] = lengths | moments
        return Plan(**values, negative_delay=self.negative_delay)

    def cut(self, strict: bool = True) -> Cut:
        """The log as known at the cut-off. Unless `strict`, impossible rows are only left out."""
        log = self.log()
        plan = self._plan(log)
        cut = self._latest(
            "cut", self._key(plan, self.where), lambda: Cut(log, plan, self._chosen())
        )
        if strict and log.facts["leaks"]:
            raise DefcvrError(
                f"The feature '{log.facts['leaks'][0]}' is a column of the conversions, so only "
                "converted rows have it and it would leak the label. Remove it from the features."
            )
        if strict:
            cut.refuse_faults()
        return cut

    def notes(self, cut: Cut) -> list[str]:
        """Sentences on what was read and what was set aside."""
        if (chosen := self._chosen()) is None:
            return [*describe(cut)]
        terms = " and ".join(f"{name}={value}" for name, value in self.where.items())
        return [*describe(cut), f"Kept {chosen.sum():,} of {len(chosen):,} rows, with {terms}."]

    def span(self) -> Span:
        """When the clicks begin and end, the cut-off in force and the end of observation."""
        return Span.of(self.cut())

    def _edges(self, numbers: np.ndarray, weight: Floats | None) -> tuple[float, ...]:
        return features.quantile_edges(numbers, self.bins, weight)

    def _fit_encoder(self, cut: Cut) -> Encoder:
        log, layout = cut.log, cut.log.layout
        rows = np.concatenate([cut.train, cut.unclicked])
        if (weight := click_counts(cut.tempered_weight)) is not None:
            weight = np.append(weight, np.ones(len(cut.unclicked)))
        inputs: list[Categorical | Numeric] = []
        with progress("Learning the features", len(layout.features)) as advance:
            for name in layout.features:
                if name in layout.categorical:
                    codes, values = factorize(log.text(name))
                    limits = weight, self.min_count, self.max_values
                    inputs.append(features.vocabulary(name, codes[rows], values, *limits))
                else:
                    numbers = log.number(name)[rows]
                    known = ~np.isnan(numbers)
                    edges = self._edges(numbers[known], None if weight is None else weight[known])
                    inputs.append(Numeric(name, edges))
                log.shelf.release()
                advance()
        return Encoder(tuple(inputs) or (features.CONSTANT,))

    def _encode(self, shelf: Shelf, cut: Cut) -> None:
        log, encoder = cut.log, self._fit_encoder(cut)
        shelf.put_json("encoder", encoder.to_json())
        sets = {"train": cut.train, "test": cut.test, "unclicked": cut.unclicked}
        sets["earlier"] = cut.earlier_sample
        with progress("Encoding", sum(map(len, sets.values()))) as advance:

            def codes(rows: Index) -> Iterator[Codes]:
                for chosen, batch in log.batches(rows):
                    yield features.encode(encoder, log.features(batch), len(chosen))
                    advance(len(chosen))

            for name, rows in sets.items():
                shelf.put_array(name, codes(rows))
        identity = (log.identity(*piece, features=True) for piece in log.batches(cut.test))
        shelf.put_table("identity", map(pa.record_batch, identity))

    def _encoded(self, cut: Cut) -> tuple[Encoder, Shelf]:
        key = self._key(cut.plan, self.where, self.min_count, self.max_values, self.bins)

        def make() -> tuple[Encoder, Shelf]:
            shelf = self._shelved(key, lambda shelf: self._encode(shelf, cut))
            return Encoder.from_json(shelf.json("encoder")), shelf

        encoder, shelf = self._latest("encoded", key, make)
        return dataclasses.replace(encoder, cross_bits=self.hash_bits * self.crosses), shelf

    def _codes(self, cut: Cut, name: str) -> Codes:
        encoder, shelf = self._encoded(cut)
        return shelf.array(name, np.int32).reshape(-1, len(encoder.inputs))

    def clicks(self) -> Table:
        """Every click before the cut-off: the training and the validation rows together."""
        cut = self.cut()
        return cut.table(self._codes(cut, "train"))

    def earlier(self) -> Table | None:
        """A sample of the clicks before a short `train_period`, to learn the long delays from."""
        cut = self.cut()
        rows = cut.earlier_sample
        return cut.table(self._codes(cut, "earlier"), rows) if len(rows) else None

    def load(self, seed: int) -> Dataset:
        cut = self.cut()
        followed = np.flatnonzero(cut.elapsed > 0).astype(cut.train.dtype)
        layout, count = cut.log.layout, len(followed)
        seen = int((~np.isnan(cut.delay)).sum())
        if seen in (0, count):
            raise DefcvrError(
                f"{'All' if seen else 'None'} of the {counted(count, 'click')} before the cut-off "
                f"({cut.spell(cut.observed)}) converted within the window, so there is nothing to "
                f"learn from. Check the column '{layout.conversion_time}', dataset.as_of and "
                "dataset.window."
            )
        clicks, (encoder, shelf) = self.clicks(), self._encoded(cut)
        train, validation = split(clicks, followed, self.validation, seed)

        facts = {
            "train/rows": len(train),
            "train/immature_share": float((train.elapsed < cut.clock.maturity).mean()),
        } | {f"data/{name}": number for name, number in cut.counts.items() if number}
        if (eventual := cut.eventual()) is not None:
            eventual = eventual[train.rows]
            facts["train/mislabel_ratio"] = 1 - float(
                train.converted.sum() / max(eventual.sum(), 1)
            )
        test = unobserved = None
        if len(cut.test):
            test = Holdout(
                self._codes(cut, "test"),
                cut.labels(cut.test),
                shelf.table("identity"),
                cut.column(layout.weight, cut.test),
                true_cvr=cut.column("true_cvr" if layout.truth else None, cut.test),
            )
        if unclicked := len(cut.unclicked):
            unobserved = _Unclicked(self._codes(cut, "unclicked"), unclicked / (unclicked + count))
        notes = (*self.notes(cut), describe_test(cut))
        cut.log.shelf.release()
        return Dataset(
            encoder,
            cut.clock,
            train,
            validation,
            test,
            unobserved=unobserved,
            eventual=eventual,
            facts=facts,
            notes=notes,
            earlier=self.earlier(),
            provenance={"reading": self.hints()},
        )

    def groups(self, by: str | None = None) -> Groups:
        """Rows grouped by click day, or by the text of any column of the clicks; in label order."""
        cut = self.cut()
        return Groups.by_day(cut) if by is None else Groups.by_text(cut, *self._column(by))

    def values(self, column: str) -> dict[str, int]:
        """A column's values before the cut-off and their counts, the most frequent first."""
        codes, values = self._column(column)
        values, counts = features.by_frequency(codes[self.cut().train], values)
        return dict(zip(values.to_pylist(), counts.tolist(), strict=True))

    def rows_with(self, values: Mapping[str, Floats]) -> Iterator[pa.RecordBatch]:
        """`row` (counted from 1), key and click time of each row of `clicks`, beside `values`."""
        cut, start = self.cut(), 0
        for rows, batch in cut.log.batches(cut.train):
            identity = {"row": pa.array(rows + 1)} | cut.log.identity(rows, batch, features=False)
            added = {name: column[start : start + len(rows)] for name, column in values.items()}
            start += len(rows)
            yield pa.record_batch(identity | added)

    def write_rows(self, path: str | Path, values: Mapping[str, Floats]) -> None:
        """Writes `rows_with(values)` as CSV or Parquet."""
        with writing(path, self.paths()) as write:
            for batch in self.rows_with(values):
                write(batch)
