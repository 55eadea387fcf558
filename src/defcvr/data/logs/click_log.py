"""An opened click log. It takes its events through the pipeline, and keeps each stage's result."""

from collections.abc import Iterator, Mapping
from copy import copy
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from defcvr.data.dataset import Dataset, Holdout, Loader, Orders
from defcvr.data.encoder import Encoder
from defcvr.data.logs.remembered import remembered, remembered_amounts
from defcvr.data.logs.settings import LogSettings
from defcvr.data.pipeline.costs import Costs, click_costs
from defcvr.data.pipeline.encoding import Encoding
from defcvr.data.pipeline.events import Events
from defcvr.data.pipeline.notes import describe, describe_test
from defcvr.data.pipeline.orders import Ledger
from defcvr.data.pipeline.relational import by_frequency
from defcvr.data.pipeline.snapshot import Snapshot
from defcvr.data.pipeline.split import split
from defcvr.data.pipeline.views import Groups, Span
from defcvr.data.table import Codes, Floats, Score, Table
from defcvr.data.times import SECOND, from_days
from defcvr.errors import DefcvrError, counted


@dataclass(frozen=True)
class _Unclicked:
    codes: Codes
    share: float

    def sample(self, random: np.random.Generator, count: int) -> Codes:
        return self.codes.take(random.integers(len(self.codes), size=count), 0)


class ClickLog:
    """Reads the events of `source`, or takes them from `previous` if that has read the same."""

    has_clicks = True
    """False for counts of conversions alone. Their rows' weights are nominal, and give no rates."""

    def __init__(self, source: LogSettings, previous: Loader | None = None) -> None:
        self.source, roles, options = source, source.roles(), source.parse_options()
        pinned = source.pinned()  # A column that is read later must have the same rows.
        self._key: tuple[Any, ...] = source.name, pinned.stamp(), source.frames, roles, options
        if isinstance(previous, ClickLog) and previous._key == self._key:
            self.events: Events = previous.events
        else:
            cache_key = self._key if source.uses_cache() else None
            self.events = Events(pinned.inputs, roles, options, cache_key)

    def replace(self, **settings: Any) -> "ClickLog":
        """This log with other settings. It is read again only if they change what is read."""
        return ClickLog(self.source.replace(**settings), self)

    def at(self, day: float, test_days: float | None = None) -> "ClickLog":
        """This log cut at `day` on the axis of `span`, and tested on the `test_days` after."""
        period = self.source.test_period if test_days is None else f"{test_days:.9f}d"
        return self.replace(as_of=self.events.axis.setting(from_days(day)), test_period=period)

    @cached_property
    def unchecked_snapshot(self) -> Snapshot:
        """For an audit, which reports the faults and the leaks that `snapshot` refuses."""
        return Snapshot(self.events, self.source.snapshot_settings(self.events.axis))

    @property
    def snapshot(self) -> Snapshot:
        """The log as known at the cut-off."""
        if self.events.leaks:
            raise DefcvrError(
                f"The feature '{self.events.leaks[0]}' is a column of the conversions, so only "
                "converted rows have it and it would leak the label. Remove it from the features."
            )
        self.unchecked_snapshot.refuse_faults()
        return self.unchecked_snapshot

    @cached_property
    def encoding(self) -> Encoding:
        return Encoding(self.snapshot, self.source.encoding_settings())

    def encoded_by(self, encoder: Encoder) -> "ClickLog":
        """This log in a stored model's codes."""
        log = copy(self)
        log.encoding = Encoding(self.snapshot, self.source.encoding_settings(), encoder)
        return log

    def clicks(self) -> Table:
        """Every click before the cut-off: the training and the validation rows together."""
        return self.snapshot.train_table(self.encoding.train, self.encoding.extra["train"])

    def clicks_under(self, cvr: Score, value: Score | None) -> Table:
        """`clicks`, for summing a model's rates and conversions' values. A sample adds factors."""
        return self.clicks()

    def earlier(self) -> Table | None:
        """A sample of the clicks before a short `train_period`, to learn the long delays from."""
        return self.snapshot.earlier_table(self.encoding.earlier, self.encoding.extra["earlier"])

    @cached_property
    def ledger(self) -> Ledger | None:
        """The values and refunds of the conversions, if the log has them."""
        return Ledger(self.snapshot) if self.events.roles.value else None

    def orders(self) -> Orders | None:
        return self.ledger.known(self.clicks()) if self.ledger else None

    def costs(self) -> Costs | None:
        """What each row of `clicks` cost, if the log says."""
        return click_costs(self.snapshot, self.source.cost_table())

    def finals(self) -> list[Floats]:
        """What one click of each row of `clicks` came to: its label, then any value; or NaN."""
        snapshot, rows = self.snapshot, self.snapshot.train
        label = np.where(snapshot.settled(rows), snapshot.labels(rows), np.nan)
        return [label, *([self.ledger.final_values()] if self.ledger else [])]

    def load(self, seed: int) -> Dataset:
        source, snapshot = self.source, self.snapshot
        followed = np.flatnonzero(snapshot.elapsed > 0).astype(snapshot.train.dtype)
        seen, count = int(snapshot.converted.sum()), len(followed)
        if seen in (0, count):
            raise DefcvrError(
                f"{'All' if seen else 'None'} of the {counted(count, 'click')} before the cut-off "
                f"({snapshot.grid.spell(snapshot.observed)}) converted within the window, so there "
                f"is nothing to learn from. Check the column '{self.events.roles.conversion_time}',"
                " dataset.as_of and dataset.window."
            )
        train, validation = split(self.clicks(), followed, source.validation, seed)
        facts = {
            "train/rows": len(train),
            "train/immature_share": float((train.elapsed < snapshot.clock.maturity).mean()),
        } | {f"data/{name}": number for name, number in snapshot.counts.items() if number}
        eventual = unobserved = None
        if snapshot.settled(snapshot.train).all():
            eventual = snapshot.labels(snapshot.train)[train.rows]
            rows = snapshot.train[train.rows]
            seen, final = (self.events.count(rows[each]) for each in (train.converted, eventual))
            facts["train/mislabel_ratio"] = 1 - seen / max(final, 1)
        if unclicked := self.events.count(snapshot.unclicked):
            share = unclicked / (unclicked + self.events.count(snapshot.train[followed]))
            unobserved = _Unclicked(self.encoding.unclicked, share)
        money = self.ledger.notes() if self.ledger else ()
        data = Dataset(
            replace(self.encoding.encoder, cross_bits=source.hash_bits if source.crosses else 0),
            snapshot.clock,
            train,
            validation,
            self._holdout() if len(snapshot.test) else None,
            unobserved=unobserved,
            eventual=eventual,
            facts=facts,
            notes=(*describe(snapshot), *money, describe_test(snapshot)),
            earlier=self.earlier(),
            provenance=self.provenance(),
            orders=self.orders(),
        )
        self.events.release()
        return data

    def provenance(self) -> dict[str, Any]:
        """What a stored model keeps about its log."""
        source, snapshot = self.source, self.snapshot
        found: dict[str, Any] = {}
        if self.events.roles.clicks_where:
            found["clicks_where"] = dict(self.events.roles.clicks_where)
        if snapshot.report_lag:
            found["report_lag"] = f"{snapshot.report_lag / SECOND:f}s"
        return {
            "reading": self.reading(),
            "cutoff": self.events.axis.setting(snapshot.grid.wall(snapshot.cutoff)),
            "log": remembered(source) | remembered_amounts(source) | found,
        }

    def _holdout(self) -> Holdout:
        snapshot, rows, roles = self.snapshot, self.snapshot.test, self.events.roles
        return Holdout(
            self.encoding.test,
            snapshot.labels(rows),
            self.encoding.identity,
            snapshot.column(roles.weight, rows),
            true_cvr=snapshot.column("true_cvr" if roles.truth else None, rows),
        )

    def reading(self) -> dict[str, Any]:
        """What a stored model keeps, so that `streams.read` reads new files as these were read."""
        options, conventions = self.source.parse_options(), self.events.conventions
        if conventions["decimals"]:
            # The marks that were used take the place of `decimal`, which a file can overrule.
            options = replace(options, decimal=None)
        return asdict(options) | {"conventions": conventions}

    def span(self) -> Span:
        """When the clicks begin and end, the cut-off in force and the end of observation."""
        return Span.of(self.snapshot)

    def groups(self, by: str | None = None) -> Groups:
        """Rows grouped by click day, or by the text of any column of the clicks; in label order."""
        return Groups.of(self.snapshot, by)

    def values(self, column: str) -> dict[str, int]:
        """A column's values before the cut-off and their counts, the most frequent first."""
        values, counts = by_frequency(self.events.text(column).take(self.snapshot.train))
        return dict(zip(values, counts.tolist(), strict=True))

    def rows_with(self, values: Mapping[str, Floats]) -> Iterator[pa.RecordBatch]:
        """`row` (counted from 1), key and click time of each row of `clicks`, beside `values`."""
        start = 0
        for rows, batch in self.events.batches(self.snapshot.train):
            identity = self.events.identity(rows, batch, features=False)
            added = {name: column[start : start + len(rows)] for name, column in values.items()}
            start += len(rows)
            yield pa.record_batch({"row": rows + 1} | identity | added)
