"""`dataset=log`: a user's own clicks and conversions, in files or frames."""

import codecs
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Self
from zoneinfo import ZoneInfo

from defcvr.config.settings import one_of
from defcvr.data.io.inputs import Frame, ParseOptions, Part, find_files, open_files
from defcvr.data.logs.parsed import Layout
from defcvr.data.logs.source import ClickSource, accepted_by
from defcvr.data.times import unit
from defcvr.errors import DefcvrError


@dataclass
class FileSource(ClickSource):
    """A log in files, or in frames that stand in for them."""

    path: str | None = None
    _frames = ()  # type: tuple[Frame, ...]

    def _patterns(self) -> list[str]:
        """Where the clicks are, then the conversions if they are apart."""
        if self.path is None:
            raise DefcvrError("Set dataset.path to the log: a file, a folder or a glob.")
        return [self.path]

    def with_frames(self, clicks: Any, conversions: Any = None) -> Self:
        """This source on pandas, Polars or Arrow tables. It then touches no file."""
        changed = self.replace()
        del changed._memo
        changed._frames = (Frame(clicks, "The clicks table"),)
        if conversions is not None:
            changed._frames += (Frame(conversions, "The conversions table"),)
        return changed

    def paths(self) -> list[Path]:
        return [] if self._frames else [f for p in self._patterns() for f in find_files(p)]

    def stamp(self) -> str:
        states = ((path.resolve(), path.stat()) for path in self.paths())
        return "".join(f"{p} {s.st_size} {s.st_mtime_ns} {s.st_ctime_ns}\n" for p, s in states)

    def hints(self) -> dict[str, Any]:
        # The log that was trained on, even if its files have changed since.
        log = self._memo["log"][1] if "log" in self._memo else self.log()
        found = log.facts["conventions"]
        # The marks that were used take the place of `decimal`, which a file can overrule.
        return (
            super().hints()
            | {"conventions": found}
            | ({"decimal": None} if found["decimals"] else {})
        )

    def _on_disk(self) -> bool:
        return not self._frames

    def _parts(self, wanted: list[str]) -> tuple[list[Part], list[Part]]:
        layout = self.layout()
        given: list[list[Part]] = [[frame] for frame in self._frames]
        clicks, *apart = given or [open_files(p, wanted, layout.spelling) for p in self._patterns()]
        if apart and layout.key is None:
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

    def layout(self) -> Layout:
        spelling = ParseOptions(
            self.encoding,
            self.decimal,
            tuple(self.missing),
            self.time_unit,
            self.timezone,
            self.date_format,
        )
        return Layout(
            self.click_time,
            self.conversion_time,
            tuple(self.categorical),
            tuple(self.numeric),
            self.key,
            self.weight,
            self.propensity,
            self.clicked,
            spelling=spelling,
        )
