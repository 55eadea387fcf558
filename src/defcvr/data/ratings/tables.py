"""`dataset=ratings`: a user's own ratings, as a table to train on and a random one to test on."""

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import Field

from defcvr.data.io.inputs import FrameInput, Input, fold
from defcvr.data.io.listing import find_files
from defcvr.data.io.opening import Location, open_files
from defcvr.data.io.options import DecimalMark, Encoding, ParseOptions
from defcvr.data.io.reader import Chunk, Columns, Reader
from defcvr.data.io.urls import check_urls
from defcvr.data.ratings.source import Pairs, Ratings, RatingsSource
from defcvr.data.table import Index
from defcvr.errors import DefcvrError, counted

_PARTS = {"path": "training", "test_path": "random"}


@dataclass
class RatingTables(RatingsSource):
    """Two tables with a row for each rating; docs/ratings.md describes the settings.

    Attributes:
        given: The paths or frames that stand in for `path` and `test_path`. They are no setting.
    """

    name: str = "ratings"
    path: str | None = None
    test_path: str | None = None
    user: str = "user"
    item: str = "item"
    rating: str = "rating"
    threshold: Annotated[float, Field(allow_inf_nan=False)] = 3
    propensity: str | None = None
    decimal: DecimalMark = None
    encoding: Encoding = "utf-8"
    given = (None, None)  # type: tuple[Any, Any]

    def __post_init__(self) -> None:
        vars(self).update({k: str(v) for k, v in vars(self).items() if isinstance(v, Path)})
        check_urls(vars(self))
        super().__post_init__()
        if len({*map(fold, (self.user, self.item, self.rating))}) < 3:
            raise DefcvrError("dataset.user, item and rating must name three different columns.")

    @classmethod
    def of_data(cls, data: Any, conversions: Any, test: Any, settings: Mapping[str, Any]) -> Self:
        """On the tables or the paths of a call from Python."""
        if conversions is not None:
            raise DefcvrError("Ratings have no conversions. Pass the random ratings as test=...")
        return cls.of(settings).with_tables(data, test)

    def replace(self, **settings: Any) -> Self:
        return super().replace(**settings).with_tables(*self.given)

    def with_tables(self, train: Any, test: Any = None) -> Self:
        """This source on pandas, Polars or Arrow tables, or on paths."""
        changed = self.of(asdict(self))
        changed.given = train, test
        return changed

    def tables(self) -> tuple[Any, Any]:
        """The training and the random ratings, as paths or frames. A subclass may fetch them."""
        train, test = (
            getattr(self, setting) if given is None else given
            for setting, given in zip(_PARTS, self.given, strict=True)
        )
        if train is None:
            raise DefcvrError("Set dataset.path to the ratings that users chose to give.")
        if test is None:
            raise DefcvrError(
                "Set dataset.test_path to the ratings of randomly drawn items. Ratings that users "
                "chose to give can neither show selection bias nor test a correction of it."
            )
        return train, test

    def paths(self) -> list[Path]:
        return [file for pattern in self._patterns() for file in find_files(pattern)]

    def stamp(self) -> str:
        return "".join(Location(pattern).stamp() for pattern in self._patterns())

    def _patterns(self) -> list[str]:
        return [pattern for pattern in (self.path, self.test_path) if pattern]

    def read(self) -> Ratings:
        """Ids are numbered, and rows are sorted, so that the files' order changes no result."""
        options = ParseOptions(self.encoding, self.decimal)
        train, test = self.tables()
        train = self._read(train, "training", options, self.propensity)
        test = self._read(test, "random", options, None)
        user_ids, users = _numbered(train["user"], test["user"])
        item_ids, items = _numbered(train["item"], test["item"])
        pairs, orders = [], []
        for table, user, item in zip((train, test), users, items, strict=True):
            rating = table["rating"].to_numpy()
            orders.append(order := np.lexsort((rating, item, user)))
            pairs.append(Pairs(user[order], item[order], rating[order] >= self.threshold))
        chosen, random = pairs
        self._check(chosen, random)
        propensity = train["propensity"].to_numpy()[orders[0]] if self.propensity else None
        return Ratings(
            user_ids,
            item_ids,
            chosen,
            random,
            propensity=None if propensity is None else propensity.astype(np.float32),
            columns=(self.user, self.item),
            notes=self._notes(train["rating"].to_numpy(), chosen, random),
            reading=asdict(options),
        )

    def _read(
        self, table: Any, part: str, options: ParseOptions, propensity: str | None
    ) -> pa.Table:
        """The columns `user`, `item`, `rating` and perhaps `propensity`, with no empty cell."""
        columns = Columns([self.user, self.item], [self.rating, *filter(None, [propensity])])
        inputs: list[Input]
        if isinstance(table, str | Path):
            inputs = open_files(table, columns.names, options)
        else:
            inputs = [FrameInput(table, f"The table of {part} ratings")]

        def convert(chunk: Chunk) -> pa.RecordBatch:
            values = {
                "user": chunk.text(self.user).dictionary_decode(),
                "item": chunk.text(self.item).dictionary_decode(),
                "rating": _number(chunk, self.rating),
            }
            for role, column in values.items():
                is_filled = ~np.asarray(column.is_null(nan_is_null=True))
                reason = f"is no {role}. Fill it in, or remove the row."
                chunk.require(getattr(self, role), is_filled, reason)
            if propensity:
                values["propensity"] = _number(chunk, propensity)
                chance = np.asarray(values["propensity"])
                reason = "is no propensity, which is above 0 and at most 1."
                chunk.require(propensity, (chance > 0) & (chance <= 1), reason)
            return pa.record_batch(values)

        batches = [*Reader(options).read(inputs, columns, convert, f"Reading {part} ratings")]
        if not sum(map(len, batches)):
            raise DefcvrError(f"{inputs[0].label} has no ratings.")
        return pa.Table.from_batches(batches)

    def _check(self, chosen: Pairs, random: Pairs) -> None:
        if all(map(np.array_equal, vars(chosen).values(), vars(random).values())):
            raise DefcvrError(
                "dataset.path and dataset.test_path hold the same ratings. The test needs others, "
                "of randomly drawn items."
            )
        for role in ("user", "item"):
            if not np.isin(getattr(random, role), getattr(chosen, role)).any():
                raise DefcvrError(
                    f"No {role} of the random ratings has a training rating. Check that both "
                    f"tables spell the ids in '{getattr(self, role)}' alike."
                )
        if random.label.all() or not random.label.any():
            raise DefcvrError(
                f"{'All' if random.label.any() else 'None'} of the random ratings reach "
                f"dataset.threshold={self.threshold:g}. Set it to the least rating that is "
                "positive, which is 1 for ratings of 0 and 1."
            )

    def _notes(self, rating: np.ndarray, chosen: Pairs, random: Pairs) -> tuple[str, ...]:
        notes = [
            f"Ratings run from {rating.min():g} to {rating.max():g}, and {self.threshold:g} or "
            f"more is positive: {chosen.label.mean():.1%} of the training ratings, and "
            f"{random.label.mean():.1%} of the random ones."
        ]
        for part, pairs in zip(_PARTS.values(), (chosen, random), strict=True):
            if again := int(((np.diff(pairs.user) == 0) & (np.diff(pairs.item) == 0)).sum()):
                notes.append(
                    f"Kept {counted(again, f'{part} rating')} whose user and item have another."
                )
        known = np.isin(random.user, chosen.user) & np.isin(random.item, chosen.item)
        if cold := int((~known).sum()):
            notes.append(
                f"Kept {counted(cold, 'random rating')} whose user or item has no training rating."
            )
        return tuple(notes)


def _number(chunk: Chunk, column: str) -> pa.Array:
    """The reader's remedies for a bad cell are a log's, where a number may be missing."""
    try:
        return chunk.number(column)
    except DefcvrError as error:
        message = re.sub(r"Mend it, or .*", "Mend it, or remove the row.", str(error))
        raise DefcvrError(message) from None


def _numbered(train: pa.ChunkedArray, test: pa.ChunkedArray) -> tuple[np.ndarray, list[Index]]:
    """The distinct ids, and each row's place among them. By length first, `u9` precedes `u10`."""
    ids = pa.chunked_array([*train.chunks, *test.chunks]).unique()
    keys = pa.table({"length": pc.binary_length(ids), "id": ids})
    ids = keys.sort_by([("length", "ascending"), ("id", "ascending")])["id"].combine_chunks()
    return np.asarray(ids), [pc.index_in(part, ids).to_numpy() for part in (train, test)]
