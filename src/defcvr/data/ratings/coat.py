"""Coat (Schnabel, Swaminathan, Singh, Chandak and Joachims, ICML 2016)."""

import io
import warnings
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np

from defcvr.data.encoder import FIRST, MISSING, UNSEEN, Attribute
from defcvr.data.ratings.source import Pairs, RatingFiles, Ratings
from defcvr.data.table import Floats
from defcvr.errors import DefcvrError

_FILES = {
    "train.ascii",
    "test.ascii",
    "propensities.ascii",
    *(f"{side}_features{end}" for side in ("user", "item") for end in (".ascii", "_map.txt")),
}
_REMEDY = "Set dataset.path to an intact coat.zip, or to the folder that it unpacks to."


@dataclass
class CoatSource(RatingFiles):
    """The archive or its unpacked folder. If neither is in the default place, it is downloaded."""

    name: str = "coat"
    url: str = "https://www.cs.cornell.edu/~schnabts/mnar/coat.zip"
    sha256: str = "6073d0b515ed1f6e830e4fead66dc76ad7991a7553eaa58e228b234a9d19daed"
    patterns: ClassVar[tuple[str, ...]] = ("coat.zip", *_FILES)
    credit: ClassVar[str] = (
        "Coat: Schnabel, Swaminathan, Singh, Chandak and Joachims, ICML 2016. Delays are simulated."
    )

    def read(self) -> Ratings:
        files = self._files()
        train = self._matrix(files, "train.ascii")
        pairs = [self._pairs(train, "train.ascii")]
        pairs.append(self._pairs(self._matrix(files, "test.ascii", train.shape), "test.ascii"))
        propensity = None
        if "propensities.ascii" in files:
            propensity = self._matrix(files, "propensities.ascii", train.shape)[train > 0]
            if not (propensity > 0).all():
                raise DefcvrError(f"propensities.ascii has values of 0 or less. {_REMEDY}")
        attributes = tuple(
            attribute
            for of, side in enumerate(("user", "item"))
            if f"{side}_features.ascii" in files
            for attribute in self._attributes(files, side, of, train.shape[of])
        )
        users, items = map(np.arange, train.shape)
        return Ratings(users, items, pairs[0], pairs[1], attributes, propensity)

    def stamp(self) -> str:
        self._archive()  # A sweep's first run would otherwise see the data change under it.
        return super().stamp()

    def _archive(self) -> Path | None:
        """The archive, downloaded if need be; None if the files are unpacked."""
        place = self.location
        if place.is_dir() and any(place.rglob("train.ascii")):
            return None
        archive = place if place.is_file() else place / "coat.zip"
        if not archive.exists():
            if self.path:
                raise DefcvrError(f"There is no Coat data at {place}. {_REMEDY}")
            self._download(archive)
        return archive

    def _files(self) -> dict[str, bytes]:
        if (archive := self._archive()) is None:
            return {f.name: f.read_bytes() for f in self.location.rglob("*") if f.name in _FILES}
        try:
            with zipfile.ZipFile(archive) as opened:
                names = {Path(member).name: member for member in opened.namelist()}
                return {name: opened.read(names[name]) for name in _FILES & names.keys()}
        except (zipfile.BadZipFile, zlib.error, EOFError) as error:
            raise DefcvrError(f"{archive} is damaged ({error}). {_REMEDY}") from None

    def _download(self, archive: Path) -> None:
        import pooch

        try:
            pooch.retrieve(self.url, f"sha256:{self.sha256}", archive.name, archive.parent)
        except (OSError, ValueError) as error:
            cause = "its checksum is wrong" if type(error) is ValueError else type(error).__name__
            raise DefcvrError(
                f"Coat could not be downloaded from {self.url} ({cause}). "
                f"Save the archive as {archive}, or set dataset.path."
            ) from None

    def _matrix(
        self, files: dict[str, bytes], name: str, shape: tuple[int, ...] | None = None
    ) -> Floats:
        if name not in files:
            raise DefcvrError(f"{name} is missing from {self.location}. {_REMEDY}")
        try:
            with warnings.catch_warnings(action="error"):  # An empty file is only a warning.
                matrix = np.loadtxt(io.BytesIO(files[name]), np.float32, ndmin=2)
        except (ValueError, UserWarning) as error:
            cause = str(error).split(";")[0]
            raise DefcvrError(f"{name} in {self.location} is damaged: {cause}. {_REMEDY}") from None
        if shape and matrix.shape != shape:
            raise DefcvrError(
                f"{name} in {self.location} has shape {matrix.shape}, where the other files call "
                f"for {shape}. {_REMEDY}"
            )
        return matrix

    def _pairs(self, matrix: Floats, name: str) -> Pairs:
        if len(odd := np.argwhere(~np.isin(matrix, range(6)))):
            row, column = odd[0] + 1
            raise DefcvrError(
                f"{name}, row {row}, column {column}: ratings run from 1 to 5, with 0 for none. "
                f"{_REMEDY}"
            )
        user, item = np.nonzero(matrix)
        return Pairs(user, item, matrix[user, item] >= self.threshold)

    def _attributes(
        self, files: dict[str, bytes], side: str, of: int, count: int
    ) -> list[Attribute]:
        """One field for each group of one-hot columns, which the map names as `group:value`."""
        if f"{side}_features_map.txt" not in files:
            raise DefcvrError(f"{side}_features_map.txt is missing from {self.location}. {_REMEDY}")
        lines = files[f"{side}_features_map.txt"].decode("latin-1").strip().splitlines()
        groups = [line.split(":")[0] for line in lines]
        matrix = self._matrix(files, f"{side}_features.ascii", (count, len(groups)))
        attributes = []
        for group in dict.fromkeys(groups):
            block = matrix[:, np.array(groups) == group]
            codes = np.where(block.any(axis=1), FIRST + block.argmax(axis=1), MISSING)
            attributes.append(
                Attribute(f"{side}_{group}", of, (*[UNSEEN] * FIRST, *codes.tolist()))
            )
        return attributes
