"""Each click beside its first conversion, in one frame of an engine."""

from collections import Counter

import narwhals.stable.v2 as nw
import numpy as np

from defcvr.data.distributed.engine import Engine
from defcvr.data.distributed.tables import ORDER, Tables
from defcvr.data.pipeline import relational
from defcvr.data.pipeline.attribution import credited, refuse_unfit
from defcvr.data.pipeline.filters import having, text_column
from defcvr.data.pipeline.layout import TIMED_OUTCOMES
from defcvr.data.pipeline.relational import Frame, collect, count
from defcvr.data.pipeline.snapshot import SnapshotSettings
from defcvr.data.times import DAY, NEVER, TICKS, TimeGrid

_ORDERED = f"{ORDER}time"
_TIME, _NO = nw.col(_ORDERED), nw.col("row").is_null()


class Joined:
    """The clicks of `tables`, with their conversions as the `settings` attribute them.

    Attributes:
        engine: Keeps the frames that are made here, for as long as this object lasts.
        clicks: With `repeated`, `lone_refund`, and the columns of the conversion that counts,
            which was known from `reported` on.
        left_out: As in `Events`.
    """

    def __init__(self, tables: Tables, settings: SnapshotSettings, engine: Engine) -> None:
        self._tables, self._settings, self.engine = tables, settings, engine
        self._layout = layout = tables.layout
        roles, clicks = layout.roles, tables.clicks
        if settings.attribution:
            refuse_unfit(roles, layout.borrowed, settings.attribution)
        self.left_out = Counter(blank_rows=tables.reader.blank_rows)
        if layout.is_apart or roles.conversions_where:
            self.left_out["conversions_without_time"] = count(tables.orders.filter(_TIME == NEVER))
        refunded = nw.col(f"{ORDER}refund_time") != NEVER if "refund_time" in layout.own else _NO
        if layout.is_apart:
            clicks = self._with_first(clicks).with_columns(lone_refund=refunded & (_TIME == NEVER))
        else:
            lone = refunded & having(roles.conversions_where) & (_TIME == NEVER)
            clicks = clicks.with_columns(lone_refund=lone)
            clicks = self._with_first(clicks) if roles.key else self._with_own(clicks)
        clicks = clicks.with_columns(reported=_reported(clicks))
        self.clicks = engine.kept(clicks) if roles.key else clicks

    def _with_own(self, clicks: Frame) -> Frame:
        """Without a key, a click has the conversion that its row holds."""
        own = _or_never(_TIME, having(self._layout.roles.conversions_where))
        return clicks.with_columns(own.alias(_ORDERED), repeated=_NO)

    def _with_first(self, clicks: Frame) -> Frame:
        layout, key = self._layout, nw.col(text_column(str(self._layout.roles.key)))
        outcomes = layout.theirs if layout.is_apart else layout.own
        names = [ORDER + name for name in ("time", "wall", *outcomes)]
        keyed = clicks.select("row", "time", "wall", "clicked", key=key)
        timed = self._tables.orders.filter(_TIME != NEVER)
        orders = timed.select(*names, id="row", key=key)
        if self._settings.attribution:
            links, clicks = self._credited(orders, keyed), clicks.with_columns(repeated=_NO)
        else:
            repeats = relational.repeated_clicks(keyed.select("row", "time", "key"))
            repeats = self.engine.kept(repeats)
            self.left_out["repeated_keys"] = count(repeats)
            links = relational.attributed(orders.select("key", "id", time=_TIME), keyed, repeats)
            clicks = clicks.join(repeats.with_columns(repeated=~_NO), on="row", how="left")
            clicks = clicks.with_columns(nw.col("repeated").fill_null(False))
        links = links.select("id", "row")
        if not layout.is_apart:  # A row without a key keeps the conversion that it holds itself.
            own = timed.filter(key.is_null(), having(layout.roles.clicks_where))
            links = nw.concat([links, own.select(id="row", row="row")])

        found = keyed.select("row", clicked="time").join(orders.join(links, on="id"), on="row")
        if layout.is_apart and layout.roles.is_delay:
            click = nw.col("clicked")
            found = found.with_columns(_or_never(click + _TIME, click != NEVER).alias(_ORDERED))
        found = self.engine.kept(found.with_columns(time=_TIME, reported=_reported(found)))
        self._count(orders, found, keyed)
        first = relational.first_conversions(found, self._settings.window).select("row", *names)
        joined = clicks.drop(names, strict=False).join(first, on="row", how="left")
        times = [ORDER + role for role in outcomes if role in TIMED_OUTCOMES]
        return joined.with_columns(nw.col(_ORDERED, *times).fill_null(NEVER))

    def _credited(self, orders: Frame, clicks: Frame) -> Frame:
        settings, limit = self._settings, self._settings.limit
        known = orders.filter(_reported(orders) < limit).select(time=_TIME, wall=f"{ORDER}wall")
        tick = max(map(self._tick, (clicks.filter(nw.col("time") < limit), known)))
        time = "wall" if tick == DAY else "time"
        orders = orders.drop_nulls("key").select("id", "key", time=ORDER + time)
        clicks = clicks.drop_nulls("key").filter(nw.col("clicked"), nw.col("time") != NEVER)
        clicks = clicks.select("row", "key", time=time)
        return credited(orders, clicks, str(settings.attribution), settings.window, tick)

    def _tick(self, rows: Frame) -> int:
        """That of `TimeGrid.fitting`, which is shown a time that is off each tick, if any is."""
        off = {
            name: _or_never(nw.col("time"), nw.col("wall" if tick == DAY else "time") % tick != 0)
            for tick, name in TICKS.items()
        }
        [shown] = collect(rows.select("time", **off).select(nw.all().min())).to_pylist()
        times = np.array([time for time in shown.values() if time not in (None, NEVER)], np.int64)
        return TimeGrid.fitting(self._tables.axis, times).tick

    def _count(self, orders: Frame, found: Frame, clicks: Frame) -> None:
        """The conversions that no click has got, and those that were not its first."""
        is_lost = self._layout.is_apart and not count(found)
        if is_lost and not count(orders.join(clicks, on="key", how="semi")):
            keys = [collect(f.select("key").drop_nulls().head(1))["key"] for f in (orders, clicks)]
            if all(map(len, keys)):
                raise self._layout.no_match(*(each[0].as_py() for each in keys))
        reason = "conversions_without_click"
        if self._settings.attribution:
            reason, limit = "conversions_unattributed", self._settings.limit
            orders, found = (each.filter(_reported(each) < limit) for each in (orders, found))
        matched = count(found)
        self.left_out[reason] = count(orders) - matched
        self.left_out["further_conversions"] = matched - count(found.select("row").unique())


def _or_never(time: nw.Expr, where: nw.Expr) -> nw.Expr:
    return nw.when(where).then(time).otherwise(nw.lit(NEVER, nw.Int64))


def _reported(orders: Frame) -> nw.Expr:
    if (name := f"{ORDER}report_time") not in orders.collect_schema():
        return _TIME
    return relational.reported(_TIME, nw.col(name))
