"""The steps that filter, join and count a log's rows, written once for any engine.

Each takes and returns Narwhals lazy frames, and relies on no order of rows, so it runs alike on
Arrow, Polars, DuckDB or Spark. Clicks have a unique `row`; `key` and `time` are as in `events`.
"""

from collections.abc import Mapping, Sequence
from functools import reduce
from operator import and_, or_
from typing import Any, Literal, TypeAlias

import narwhals.stable.v2 as nw
import numpy as np
import pyarrow as pa

from defcvr.data.times import NEVER

Frame: TypeAlias = nw.LazyFrame[Any]


def local(columns: pa.Table | Mapping[str, Any]) -> Frame:
    """Arrow or NumPy columns as a frame that Arrow computes on, in this process."""
    return nw.from_native(pa.table(columns)).lazy()


def collect(frame: Frame) -> pa.Table:
    return frame.collect().to_arrow()


def count(rows: Frame) -> int:
    return int(collect(rows.select(size=nw.len()))["size"][0].as_py())


def reported(time: nw.Expr, report: nw.Expr) -> nw.Expr:
    """When a conversion became known: at its report or, without one, when it happened."""
    return nw.when(report == NEVER).then(time).otherwise(nw.max_horizontal(report, time))


def having(values: Mapping[str, Sequence[str | None]]) -> nw.Expr:
    """Whether a `row` has one of its values in each column. None matches an empty cell."""

    def equal(name: str, value: str | None) -> nw.Expr:
        return nw.col(name).is_null() if value is None else (nw.col(name) == value).fill_null(False)

    terms = (reduce(or_, (equal(name, each) for each in own)) for name, own in values.items())
    return reduce(and_, terms, ~nw.col("row").is_null())


def repeated_clicks(clicks: Frame) -> Frame:
    """The `row` of every click but the earliest of each `key`. An empty key never repeats."""
    sizes = clicks.group_by("key", drop_null_keys=True).agg(nw.len().alias("size"))
    shared = clicks.join(sizes.filter(nw.col("size") > 1), on="key", how="semi")
    is_earliest = nw.col("key").is_first_distinct().over(order_by=["time", "row"])
    return shared.with_columns(earliest=is_earliest).filter(~nw.col("earliest")).select("row")


def attributed(conversions: Frame, clicks: Frame, repeated: Frame) -> Frame:
    """Each conversion's `time`, beside the `row` of the earliest click with its `key`.

    Conversions without such a click are left out. `repeated` is `repeated_clicks(clicks)`. Further
    columns of the conversions are kept, and order those of one click and one time.
    """
    further = [name for name in conversions.collect_schema() if name not in ("key", "time")]
    kept = "row", "time", *further
    # The repeats go first, or a key with many clicks and conversions would give every pair.
    earliest = clicks.select("key", "row").join(repeated, on="row", how="anti")
    # Arrow hashes the right side of a join, so the smaller table goes there.
    return earliest.join(conversions, on="key").select(*kept).sort(*kept)


def credited(conversions: Frame, clicks: Frame, lookback: int | None = None) -> Frame:
    """Each conversion's `id`, beside the `row` of the latest click of its `key` up to its `time`.

    With `lookback`, it is the earliest click at most so long before, if there is one. Conversions
    before every click of their key are left out. All but the keys are 64-bit integers.
    """
    clicks = clicks.join(conversions.select("key"), on="key", how="semi")
    found = _nearest_click(conversions, clicks, "forward")
    if lookback is not None:
        since = nw.min_horizontal(nw.col("time") - lookback, "clicked")
        found = _nearest_click(found.with_columns(time=since), clicks, "backward")
    return found.select("id", "row")


def _nearest_click(
    conversions: Frame, clicks: Frame, fill: Literal["forward", "backward"]
) -> Frame:
    """Adds the `row` and the time `clicked` of the click before (`forward`) or after each one.

    This is an as-of join, which neither Arrow's nor Spark's frames have. Both tables are sorted
    together, so it takes n log n however many rows share a key.
    """
    none, no_key = nw.lit(None, nw.Int64), nw.lit(None, clicks.collect_schema()["key"])
    # At equal times, the clicks stand on the side that is filled from.
    side = 1 if fill == "forward" else -1
    rows = nw.concat(
        [
            clicks.select("key", "time", "row", side=nw.lit(0), id=none, clicked="time", of="key"),
            conversions.select(
                "key", "time", row=none, side=nw.lit(side), id="id", clicked=none, of=no_key
            ),
        ]
    )
    order, filled = ["time", "side", "row"], nw.col("row", "clicked", "of").fill_null(strategy=fill)
    if rows.implementation.is_pyarrow():  # It has no such window by key; a cluster needs one.
        rows = rows.with_columns(filled.over(order_by=["key", *order]))
    else:
        rows = rows.with_columns(filled.over("key", order_by=order))
    found = rows.filter(nw.col("side") == side, nw.col("of") == nw.col("key"))
    return found.select("key", "time", "id", "row", "clicked")


def first_conversions(conversions: Frame, window: int) -> Frame:
    """The one that counts for each `row`, from its `id`, `time`, `reported` and `clicked`.

    It is the first to be reported, so that a later report changes nothing at an earlier cut-off;
    but one from beyond the window does not hide one from within it.
    """
    ranked = conversions.with_columns(beyond=nw.col("time") - window > nw.col("clicked"))
    order = ["beyond", "reported", "time", "id"]
    return ranked.unique("row", keep="first", order_by=order).drop("beyond")


def value_counts(rows: Frame, column: str, weight: str | None = None) -> Frame:
    """Each `value` of a column of text and its `count`, the most frequent first, then by text."""
    count = nw.len() if weight is None else nw.col(weight).sum()
    counts = rows.group_by(column, drop_null_keys=True).agg(count.alias("count"))
    if weight is not None:
        # Engines add in any order, and the last bits of a sum must not decide a tie.
        counts = counts.with_columns(nw.col("count").round(9)).filter(nw.col("count") > 0)
    counts = counts.select(nw.col(column).cast(nw.String).alias("value"), "count")
    return counts.sort("count", "value", descending=[True, False])


def by_frequency(
    text: pa.DictionaryArray, weight: np.ndarray | None = None
) -> tuple[list[str], np.ndarray]:
    """The `value_counts` of one array. NumPy first adds up the rows, several times faster."""
    size = len(text.dictionary)
    totals = np.zeros(size + 1, int if weight is None else float)
    np.add.at(totals, np.asarray(text.indices.fill_null(size)), 1 if weight is None else weight)
    rows = local({"text": text.dictionary, "total": totals[:-1]})
    return listed(value_counts(rows, "text", "total"))


def listed(counts: Frame) -> tuple[list[str], np.ndarray]:
    table = collect(counts)
    return table["value"].to_pylist(), np.asarray(table["count"])
