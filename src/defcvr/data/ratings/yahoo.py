"""Yahoo! R3, from the user's own licensed copy."""

import tarfile
import zlib
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import ClassVar

import numpy as np

from defcvr.config.settings import Count
from defcvr.data.ratings.source import Pairs, RatingFiles, Ratings
from defcvr.data.table import Index
from defcvr.errors import DefcvrError

_STEM = "ydata-ymusic-rating-study-v1_0-"
_FORMAT = "Each line must be user, song and a rating from 1 to 5, separated by tabs."


@dataclass
class YahooSource(RatingFiles):
    """A folder with the training and test files, or the archive that holds them."""

    name: str = "yahoo"
    top_k: Count = 5
    patterns: ClassVar[tuple[str, ...]] = ("*train.txt", "*test.txt", "*.tgz")
    credit: ClassVar[str] = "Ratings in the format of Yahoo! R3. Delays are simulated."

    def read(self) -> Ratings:
        train, test = (self._parse(*self._find(part)) for part in ("train", "test"))
        both = np.concatenate([train, test])
        user_ids, user = np.unique(both[:, 0], return_inverse=True)
        item_ids, item = np.unique(both[:, 1], return_inverse=True)
        label = both[:, 2] >= self.threshold
        chosen, random = (
            Pairs(user[part], item[part], label[part])
            for part in (slice(len(train)), slice(len(train), None))
        )
        return Ratings(user_ids, item_ids, chosen, random)

    def _find(self, part: str) -> tuple[str, bytes]:
        place = self.location
        names = (f"{_STEM}{part}.txt", f"{part}.txt")
        if place.is_file() and fnmatch(place.name, "*.txt"):
            place = place.parent
        for name in names:
            for file in sorted(place.rglob(name)):
                return str(file), file.read_bytes()
        for archive in [place] if place.is_file() else sorted(place.glob("*.tgz")):
            try:
                with tarfile.open(archive) as opened:
                    for member in opened:
                        if Path(member.name).name in names and (read := opened.extractfile(member)):
                            return f"{member.name} in {archive}", read.read()
            except (tarfile.TarError, zlib.error, EOFError):
                raise DefcvrError(
                    f"{archive} is damaged. Replace it with an intact copy."
                ) from None
        raise DefcvrError(
            f"Yahoo! R3's {part} file was not found in {place}. Its licence does not let us supply "
            f"it. Put your own {_STEM}train.txt and {_STEM}test.txt (or train.txt and test.txt, "
            "or dataset.tgz) there, or set dataset.path. For synthetic data of the same size, run:"
            " defcvr train dataset=synthetic dataset.users=15400 dataset.items=1000 "
            "dataset.rows=311704 dataset.test_users=5400 dataset.test_items=10 dataset.top_k=5"
        )

    def _parse(self, name: str, content: bytes) -> Index:
        if not content.strip():
            raise DefcvrError(f"{name} is empty. {_FORMAT}")
        try:
            rows = np.loadtxt(content.decode("utf-8-sig").splitlines(), np.int64, ndmin=2)
        except ValueError as error:
            raise DefcvrError(f"{name} is damaged: {str(error).split(';')[0]}. {_FORMAT}") from None
        if rows.shape[1] != 3:
            raise DefcvrError(f"{name} has {rows.shape[1]} columns. {_FORMAT}")
        if len(odd := np.flatnonzero((rows[:, 2] < 1) | (rows[:, 2] > 5))):
            raise DefcvrError(
                f"{name}, row {odd[0] + 1}: the rating is {rows[odd[0], 2]}. {_FORMAT}"
            )
        return rows
