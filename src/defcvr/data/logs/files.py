"""`dataset=log`: a user's own clicks and conversions, in files or frames."""

import codecs
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Self
from zoneinfo import ZoneInfo

from defcvr.config.settings import one_of
from defcvr.data.io.inputs import FrameInput, Input, find_files, open_files
from defcvr.data.io.options import ParseOptions
from defcvr.data.logs.settings import accepted_by
from defcvr.data.logs.source import ClickSource
from defcvr.data.pipeline.events import ColumnRoles
from defcvr.data.times import unit
from defcvr.errors import DefcvrError


@dataclass
class FileSource(ClickSource):
    """A log in files, or in frames that stand in for them."""

    path: str | None = None

    def _patterns(self) -> list[str]:
        """Where the clicks are, then the conversions if they are apart."""
        if self.path is None:
            raise DefcvrError("Set dataset.path to the log: a file, a folder or a glob.")
        return [self.path]

    def with_frames(self, clicks: Any, conversions: Any = None) -> Self:
        """This source on pandas, Polars or Arrow tables. It then touches no file."""
        changed = self.replace()
        changed.frames = (FrameInput(clicks, "The clicks table"),)
        if conversions is not None:
            changed.frames += (FrameInput(conversions, "The conversions table"),)
        return changed

    def paths(self) -> list[Path]:
        return [] if self.frames else [f for p in self._patterns() for f in find_files(p)]

    def stamp(self) -> str:
        states = ((path.resolve(), path.stat()) for path in self.paths())
        return "".join(f"{p} {s.st_size} {s.st_mtime_ns} {s.st_ctime_ns}\n" for p, s in states)

    def inputs(self) -> tuple[list[Input], list[Input]]:
        roles, given = self.roles(), [[frame] for frame in self.frames]
        options = self.parse_options()
        clicks, *apart = given or [open_files(p, roles.names, options) for p in self._patterns()]
        if apart and roles.key is None:
            raise DefcvrError("Set dataset.key to the column that ties a conversion to its click.")
        return clicks, apart[0] if apart else []


def _zone(name: str) -> None:
    try:
        ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        raise ValueError("write a zone such as UTC or Europe/Paris") from None


def _encoding(name: str) -> None:
    try:
        codecs.lookup(name)
    except LookupError:
        raise ValueError("write an encoding such as utf-8, cp1252 or utf-16") from None


@dataclass
class LogSource(FileSource):
    """docs/logs.md describes these settings."""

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
    time_unit: Annotated[str | None, accepted_by(unit)] = None
    timezone: Annotated[str | None, accepted_by(_zone)] = None
    date_format: str | None = None
    decimal: Annotated[str | None, accepted_by(one_of("point", "comma").func)] = None  # type: ignore[arg-type]
    missing: list[str] = field(default_factory=list)
    encoding: Annotated[str, accepted_by(_encoding)] = "utf-8"

    def __post_init__(self) -> None:
        super().__post_init__()
        named = [*self.categorical, *self.numeric]
        if twice := [name for name in named if named.count(name) > 1]:
            raise DefcvrError(f"The feature '{twice[0]}' is named twice. Name it once.")
        if self.conversion_time.casefold() in map(str.casefold, named):
            raise DefcvrError(
                f"'{self.conversion_time}' is the conversion time, which gives the label away. "
                "Remove it from the features."
            )

    def _patterns(self) -> list[str]:
        return super()._patterns() + ([self.conversions] if self.conversions else [])

    def roles(self) -> ColumnRoles:
        return ColumnRoles(
            self.click_time,
            self.conversion_time,
            tuple(self.categorical),
            tuple(self.numeric),
            self.key,
            self.weight,
            self.propensity,
            self.clicked,
        )

    def parse_options(self) -> ParseOptions:
        return ParseOptions(
            self.encoding,
            self.decimal,
            tuple(self.missing),
            self.time_unit,
            self.timezone,
            self.date_format,
        )
