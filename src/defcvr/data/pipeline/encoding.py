"""Learns vocabularies and bins from the rows before the cut-off, and encodes a snapshot's rows."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from defcvr.data.encoder import CONSTANT, HOUR_OF_DAY, WEEKDAY, Categorical, Encoder, Numeric
from defcvr.data.pipeline.cache import CacheEntry, cached
from defcvr.data.pipeline.snapshot import Snapshot
from defcvr.data.table import Codes, ExtraCodes, Floats, Index
from defcvr.data.times import DAY, TimeGrid
from defcvr.system.progress import progress

_MOST_HALVINGS = 5
"""With 16 bins, the outermost then holds one row in 512."""
_LEAST_IN_TAIL = 100
"""Clicks. A plain penalty would shrink a smaller bin's effect to less than its neighbour's."""
_FINE_BINS = 240
"""With the tails' bins and the reserved codes, this fits in a byte. LightGBM makes 255."""
_FINE_ROWS = 500_000
"""The fine bins are placed on a sample of at most this size, as LightGBM places its own."""
_MOST_BATCH_ROWS = 2**20
_SETS = "train", "unclicked", "earlier"


@dataclass(frozen=True)
class EncodingSettings:
    """A source's settings of the same names.

    Attributes:
        edges: Gives the edges of the bins from a column's numbers, `bins` and the rows' weights.
    """

    min_count: int
    max_values: int
    bins: int
    edges: Callable[[Floats, int, Floats | None], tuple[float, ...]] = field(repr=False)


class Encoding:
    """Encodes a snapshot, or finds the result in the cache.

    Args:
        encoder: A stored model's, in place of one that is learned from the snapshot.

    Attributes:
        train, unclicked, earlier: The field codes of those rows; of the last, the sample's.
        extra: The extra codes of each, by those names.
        test: The wide codes of the test rows.
        identity: The key, the click time and the features of the test rows.
    """

    def __init__(
        self, snapshot: Snapshot, settings: EncodingSettings, encoder: Encoder | None = None
    ) -> None:
        log_key = snapshot.events.cache_key
        key = log_key and (*log_key, snapshot.settings, encoder or settings)
        entry = cached(
            key, lambda entry: _encode(entry, snapshot, encoder or fit_encoder(snapshot, settings))
        )
        self.encoder = Encoder.from_json(entry.json("encoder"))
        self.train, self.unclicked, self.earlier = (
            entry.array(name, np.int32).reshape(-1, len(self.encoder.inputs)) for name in _SETS
        )
        self.extra: dict[str, ExtraCodes] = {
            name: entry.array(f"{name}_extra", np.uint8).reshape(
                len(getattr(self, name)), len(self.encoder.extras)
            )
            for name in _SETS
        }
        self.test = entry.array("test", np.int32).reshape(-1, len(self.encoder.columns))
        self.identity = entry.table("identity")


def _encode(entry: CacheEntry, snapshot: Snapshot, encoder: Encoder) -> None:
    events = snapshot.events
    entry.put_json("encoder", encoder.to_json())
    sets = snapshot.train, snapshot.unclicked, snapshot.earlier_sample
    # Arrow hashes a whole vocabulary for each batch, so a large one needs large batches.
    words = (len(f.values) + len(f.rare) for f in encoder.inputs if isinstance(f, Categorical))
    least = min(max(words, default=0), _MOST_BATCH_ROWS)
    with progress("Encoding", 2 * sum(map(len, sets))) as advance:

        def codes(rows: Index) -> Iterator[Codes]:
            for chosen, batch in events.batches(rows, least):
                yield encoder.encode_fields(events.features(batch))
                advance(len(chosen))

        def extra_codes(rows: Index) -> Iterator[ExtraCodes]:
            for chosen, batch in events.batches(rows):
                yield encoder.encode_extras(events.features(batch), snapshot.click_times(chosen))
                advance(len(chosen))

        for name, rows in zip(_SETS, sets, strict=True):
            entry.put_array(name, codes(rows))
            entry.put_array(f"{name}_extra", extra_codes(rows))
    tested = events.batches(snapshot.test, least)
    wide = (encoder.encode(events.features(b), snapshot.click_times(rows)) for rows, b in tested)
    entry.put_array("test", wide)
    identity = (events.identity(*piece, features=True) for piece in events.batches(snapshot.test))
    entry.put_table("identity", map(pa.record_batch, identity))


def fit_encoder(snapshot: Snapshot, settings: EncodingSettings) -> Encoder:
    events, roles = snapshot.events, snapshot.events.roles
    rows = np.concatenate([snapshot.train, snapshot.unclicked])
    weight = snapshot.evidence()

    def categorical(name: str) -> Categorical:
        values, counts = snapshot.value_counts(name, settings.max_values)
        common = min(int((counts >= settings.min_count).sum()), settings.max_values)
        return Categorical(name, tuple(values[:common]), tuple(values[common:]))

    def numeric(name: str) -> tuple[Numeric, Numeric]:
        """The field, and its fine bins."""
        numbers = events.number(name)[rows]
        events.release()
        known = ~np.isnan(numbers)
        numbers, weights = numbers[known], None if weight is None else weight[known]
        coarse = settings.edges(numbers, settings.bins, weights)
        if len(numbers) > _FINE_ROWS:
            sample = np.random.default_rng(0).integers(len(numbers), size=_FINE_ROWS)
            numbers, weights = numbers[sample], None if weights is None else weights[sample]
        return Numeric(name, coarse), Numeric(name, quantile_edges(numbers, _FINE_BINS, weights))

    inputs: list[Categorical | Numeric] = []
    fine = []
    with progress("Learning the features", len(roles.features)) as advance:
        for name in roles.features:
            if name in roles.categorical:
                inputs.append(categorical(name))
            else:
                coarse, narrow = numeric(name)
                inputs.append(coarse)
                fine.append(narrow)
            events.release()
            advance()
    whole_days = TimeGrid.fitting(events.axis, events.click_time[rows]).tick == DAY
    return Encoder(
        tuple(inputs) or (CONSTANT,),
        fine=tuple(fine),
        cycles=(WEEKDAY,) if whole_days else (HOUR_OF_DAY, WEEKDAY),
        time_column=roles.click_time,
        zone=events.axis.zone,
    )


def quantile_edges(numbers: Floats, bins: int, weight: Floats | None) -> tuple[float, ...]:
    """Edges of at most `bins` bins of about equal counts, with the outer two split further.

    An effect often goes on growing in a tail, which one bin would flatten. So each outer bin is
    halved again and again. Edges lie halfway between values, so that a value stays in its bin when
    rounded to float32.
    """
    values, counts = np.unique(numbers, return_counts=True)
    if weight is not None:
        counts = np.bincount(np.searchsorted(values, numbers), weight, len(values))
    below = np.arange(len(values) - 1)
    if len(values) > bins:
        total = counts.sum()
        tails = total / bins / 2.0 ** np.arange(1, _MOST_HALVINGS + 1)
        tails = tails[tails >= _LEAST_IN_TAIL]
        marks = np.concatenate([np.arange(1, bins) * total / bins, tails, total - tails])
        below = np.unique(np.minimum(np.searchsorted(np.cumsum(counts), marks), len(values) - 2))
    return tuple((values[below] / 2 + values[below + 1] / 2).tolist())
