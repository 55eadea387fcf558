"""`dataset=log`: a user's own clicks and conversions, in files or frames."""

import os
import re
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Self
from zoneinfo import ZoneInfo

from pydantic import Field

from defcvr.config.settings import accepted_by, one_of
from defcvr.data.dataset import Loader
from defcvr.data.distributed.spark import SparkInput, as_input
from defcvr.data.io.inputs import Input, fold
from defcvr.data.io.listing import find_files
from defcvr.data.io.opening import Location
from defcvr.data.io.options import DecimalMark, Encoding, ParseOptions
from defcvr.data.io.urls import check_urls
from defcvr.data.logs.click_log import ClickLog
from defcvr.data.logs.sampled_log import SampledLog
from defcvr.data.logs.settings import Filter, as_setting
from defcvr.data.logs.source import ClickSource
from defcvr.data.pipeline.costs import CostTable
from defcvr.data.pipeline.filters import Where, choices
from defcvr.data.pipeline.layout import ColumnRoles
from defcvr.data.pipeline.snapshot import SnapshotSettings
from defcvr.data.times import TimeAxis, duration, unit
from defcvr.errors import DefcvrError

_EVENT_COLUMN = re.compile("(event|action|activity|hit|row|record)(name|type|kind)?")
"""The folded names of columns that tell clicks from other events."""


@dataclass
class FileSource(ClickSource):
    """A log in files, or in frames that stand in for them.

    Attributes:
        grouped_by: The columns whose segments a sample must count exactly. They are no setting.
    """

    path: str | None = None
    engine: Annotated[str, one_of("local", "spark")] = "local"
    max_rows: Annotated[int | None, Field(ge=1000)] = None
    grouped_by = ()  # type: tuple[str, ...]
    _pinned = None  # type: dict[str, Location] | None

    def __post_init__(self) -> None:
        check_urls(vars(self))
        super().__post_init__()

    def _patterns(self) -> list[str]:
        """Where the clicks are, then the conversions if they are apart."""
        if self.path is None:
            raise DefcvrError("Set dataset.path to the log: a file, a folder or a glob.")
        return [self.path]

    def with_frames(self, clicks: Any, conversions: Any = None) -> Self:
        """This source on pandas, Polars, Arrow or Spark tables. It then touches no file."""
        given = {"The clicks table": clicks, "The conversions table": conversions}
        frames = tuple(as_input(each, label) for label, each in given.items() if each is not None)
        on_spark = any(isinstance(each, SparkInput) for each in frames)
        changed = self.replace(engine="spark") if on_spark else self.replace()
        changed.frames = frames
        return changed

    def replace(self, **settings: Any) -> Self:
        changed = super().replace(**settings)
        changed.grouped_by = self.grouped_by
        return changed

    def prepared(self, task: str, by: Sequence[str | None], rates: bool) -> Self:
        changed = copy(self)
        changed.grouped_by = (*self.grouped_by, *filter(None, by))
        return changed

    def open(self, previous: Loader | None = None) -> ClickLog:
        if self.engine == "local" and self.max_rows is None:
            return super().open(previous)
        return SampledLog(self._in_session_zone(), previous)

    def _in_session_zone(self) -> Self:
        """Spark's zone is the last resort, after `timezone` and a stored model's."""
        frames = (each for each in self.frames if isinstance(each, SparkInput))
        zones = filter(None, (each.zone(self.roles().times) for each in frames))
        zone = None if self.parse_options().timezone else next(zones, None)
        return self.replace(timezone=zone) if zone else self

    def _all_patterns(self) -> list[str]:
        return [] if self.frames else self._patterns()

    def _location(self, pattern: str) -> Location:
        return self._pinned[pattern] if self._pinned else Location(pattern)

    def pinned(self) -> Self:
        pinned = copy(self)
        pinned._pinned = {pattern: Location(pattern) for pattern in self._all_patterns()}
        return pinned

    def paths(self) -> list[Path]:
        return [file for pattern in self._all_patterns() for file in find_files(pattern)]

    def stamp(self) -> str:
        return "".join(self._location(pattern).stamp() for pattern in self._all_patterns())

    def inputs(self) -> tuple[list[Input], list[Input]]:
        roles, given = self.roles(), [[frame] for frame in self.frames]
        options = self.parse_options()
        clicks, *apart = given or [
            self._location(pattern).open(roles.names, options) for pattern in self._patterns()
        ]
        if apart and roles.key is None:
            raise DefcvrError("Set dataset.key to the column that ties a conversion to its click.")
        return clicks, apart[0] if apart else []


def _zone(name: str) -> None:
    try:
        ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        raise ValueError("write a zone such as UTC or Europe/Paris") from None


def _lag(text: str) -> int:
    """A length of time, which may be 0."""
    return 0 if re.fullmatch(r"0+\.?0*[a-z]*", text) else duration(text)


@dataclass
class LogSource(FileSource):
    """docs/logs.md describes these settings.

    Attributes:
        cost_frame: The table that was given as `costs` in place of a path, if any.
    """

    name: str = "log"
    click_time: str = "click_time"
    conversion_time: str = "conversion_time"
    conversions: str | None = None
    key: str | None = None
    categorical: list[str] = field(default_factory=list)
    numeric: list[str] = field(default_factory=list)
    weight: str | None = None
    propensity: str | None = None
    clicked: str | None = None
    value: str | None = None
    refund_time: str | None = None
    refund_value: str | None = None
    cost: str | None = None
    costs: str | None = None
    cost_day: str = "date"
    time_unit: Annotated[str | None, accepted_by(unit)] = None
    timezone: Annotated[str | None, accepted_by(_zone)] = None
    date_format: str | None = None
    decimal: DecimalMark = None
    missing: list[str] = field(default_factory=list)
    encoding: Encoding = "utf-8"
    conversions_where: Filter = field(default_factory=dict)
    attribution: Annotated[str | None, accepted_by(one_of("first_click", "last_click").func)] = None  # type: ignore[arg-type]
    conversion_delay: str | None = None
    delay_unit: Annotated[str | None, accepted_by(unit)] = None
    report_time: str | None = None
    report_lag: Annotated[str | None, accepted_by(_lag)] = None
    cost_frame = None  # type: Input | None

    def __post_init__(self) -> None:
        if not isinstance(self.costs, str | os.PathLike | None):
            self.cost_frame, self.costs = as_input(self.costs, "The cost table"), None
        if hasattr(self.cost, "columns"):
            raise DefcvrError("cost names a column. Pass a table of costs as costs=...")
        if isinstance(self.missing, list | tuple):
            self.missing = [as_setting(word) for word in self.missing]
        super().__post_init__()
        named = [*self.categorical, *self.numeric]
        if twice := [name for name in named if named.count(name) > 1]:
            raise DefcvrError(f"The feature '{twice[0]}' is named twice. Name it once.")
        if self.conversion_time.casefold() in map(str.casefold, named):
            raise DefcvrError(
                f"'{self.conversion_time}' is the conversion time, which gives the label away. "
                "Remove it from the features."
            )
        for role in (
            "value",
            "refund_time",
            "refund_value",
            "cost",
            "conversion_delay",
            "report_time",
        ):
            if (name := getattr(self, role)) and fold(name) in map(fold, named):
                raise DefcvrError(
                    f"'{name}' is dataset.{role}, an outcome that is not known when a click is bid "
                    "for. Remove it from the features."
                )
        for role, needed in (("refund_value", "refund_time"), ("refund_time", "value")):
            if getattr(self, role) and not getattr(self, needed):
                raise DefcvrError(f"dataset.{role} needs dataset.{needed}. Set that column too.")

    def inputs(self) -> tuple[list[Input], list[Input]]:
        """It checks the settings that need each other here, since a stored model supplies some."""
        clicks, conversions = super().inputs()
        roles = self.roles()
        if self.conversion_delay and self.conversion_time != LogSource.conversion_time:
            raise DefcvrError("Set dataset.conversion_time or dataset.conversion_delay, not both.")
        if roles.shares_time and not conversions and not (self.conversions_where and self.key):
            raise DefcvrError(
                f"'{self.click_time}' times both clicks and conversions. For a table of events, "
                "set dataset.key, and say which rows are which, as in dataset.where.event=click "
                "dataset.conversions_where.event=purchase."
            )
        leaks = [n for n in roles.features if fold(n) in map(fold, self.conversions_where)]
        if leaks and not conversions and not roles.shares_time:
            raise DefcvrError(
                f"'{leaks[0]}' is in dataset.conversions_where, so it gives the label away. Remove "
                "it from the features."
            )
        return clicks, conversions

    @classmethod
    def of_data(cls, data: Any, conversions: Any, test: Any, settings: Mapping[str, Any]) -> Self:
        """On the tables or the paths of a call from Python, which by default leaves no cache."""
        if test is not None:
            raise DefcvrError('test= takes the random ratings of dataset="ratings".')
        is_path = [isinstance(each, str | os.PathLike) for each in (data, conversions)]
        if conversions is not None and is_path[0] != is_path[1]:
            raise DefcvrError(
                "Give the clicks and the conversions both as tables or both as paths."
            )
        if not is_path[0]:
            return cls.of(settings).with_frames(data, conversions)
        paths = {"path": data} | ({"conversions": conversions} if conversions else {})
        return cls.of({**paths, "cache": False, **settings})

    def with_frames(self, clicks: Any, conversions: Any = None) -> Self:
        is_one = conversions is clicks and self._may_hold_both()
        return super().with_frames(clicks, None if is_one else conversions)

    def _may_hold_both(self) -> bool:
        """Whether a table that is given as the clicks and as the conversions is read only once."""
        return bool(self.conversions_where) or fold(self.click_time) == fold(self.conversion_time)

    def replace(self, **settings: Any) -> Self:
        changed = super().replace(**settings)
        if "costs" not in settings:
            changed.cost_frame = self.cost_frame
        return changed

    def _all_patterns(self) -> list[str]:
        # A subclass that fetches its frames needs no path. `inputs` asks any other for one.
        own = super()._all_patterns() if self.path else []
        return own + ([self.costs] if self.costs else [])

    def cost_table(self) -> CostTable | None:
        amount, options = self.cost or "cost", self.parse_options()
        if self.cost_frame:
            return CostTable([self.cost_frame], self.cost_day, amount, options)
        if self.costs:
            files = self._location(self.costs).open([self.cost_day, amount], options)
            return CostTable(files, self.cost_day, amount, options)
        return None

    def _patterns(self) -> list[str]:
        is_one = self.conversions == self.path and self._may_hold_both()
        return super()._patterns() + ([self.conversions] if self.conversions and not is_one else [])

    def _clicks_where(self) -> Where:
        """The terms of `where` that say what a click is. They apply before keys are matched.

        The others pick a segment, and apply afterwards: a click outside it is a click all the
        same, and keeps the conversions that are its own.
        """
        is_apart = len(self.frames) > 1 if self.frames else bool(self.path and self._patterns()[1:])
        clicks = {
            name: value
            for name, value in self.where.items()
            if any(each.lower() in ("click", "ad_click") for each in choices(value))
        }
        if not (self.conversions_where or self.attribution):
            return clicks if is_apart else {}
        theirs = {fold(name): value for name, value in self.conversions_where.items()}
        kinds = {
            name: value
            for name, value in self.where.items()
            if theirs.get(fold(name), value) != value or _EVENT_COLUMN.fullmatch(fold(name))
        }
        is_event_table = fold(self.click_time) == fold(self.conversion_time) and not is_apart
        return kinds or clicks or (self.where if is_event_table else {})

    def roles(self) -> ColumnRoles:
        return ColumnRoles(
            self.click_time,
            self.conversion_delay or self.conversion_time,
            tuple(self.categorical),
            tuple(self.numeric),
            self.key,
            self.weight,
            self.propensity,
            self.clicked,
            value=self.value,
            refund_time=self.refund_time,
            refund_value=self.refund_value,
            cost=None if self.costs or self.cost_frame else self.cost,
            report_time=self.report_time,
            is_delay=bool(self.conversion_delay),
            delay_unit=self.delay_unit,
            clicks_where=self._clicks_where(),
            conversions_where=self.conversions_where,
        )

    def snapshot_settings(self, axis: TimeAxis) -> SnapshotSettings:
        lag = None if self.report_lag is None else _lag(self.report_lag)
        given = super().snapshot_settings(axis)
        return replace(given, attribution=self.attribution, report_lag=lag)

    def parse_options(self) -> ParseOptions:
        return ParseOptions(
            self.encoding,
            self.decimal,
            tuple(self.missing),
            self.time_unit,
            self.timezone,
            self.date_format,
        )
