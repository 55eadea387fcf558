"""The data that benchmarks run on."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from defcvr.data.logs import LogSource, SyntheticLogSource
from defcvr.data.ratings import SyntheticSource
from defcvr.system.files import data_folder

SEVENTEEN = [20_000, 3_000, 10_000, 10, 300, 20, 5_000, 1_000, 2_000, *[40] * 8]
"""Cardinalities like those of Criteo's 17 fields."""


def yahoo_format(folder: Path) -> Path:
    """Synthetic ratings in the format and size of Yahoo! R3."""
    size = {"users": 15_400, "items": 1000, "rows": 311_704, "test_users": 5400, "test_items": 10}
    ratings = SyntheticSource.of(size).read()
    folder.mkdir(parents=True, exist_ok=True)
    for name, pairs in (("train", ratings.chosen), ("test", ratings.random)):
        rows = np.column_stack([pairs.user + 1, pairs.item + 1, np.where(pairs.label, 4, 2)])
        np.savetxt(folder / f"{name}.txt", rows, "%d", "\t")
    return folder


@dataclass(frozen=True)
class LogFile:
    path: Path
    settings: dict[str, object]

    @classmethod
    def write(cls, path: Path, rows: int, **world: object) -> "LogFile":
        """A synthetic export of 60 days, with a window of 14 and a cut-off after 42."""
        source = SyntheticLogSource.of({"rows": rows, "days": 60, "mean_delay": 4, **world})
        source.write(path)
        roles = source.roles()
        settings = {
            "click_time": roles.click_time,
            "conversion_time": roles.conversion_time,
            "categorical": list(roles.categorical),
            "numeric": list(roles.numeric),
            "window": "14d",
            "as_of": "2024-02-12",
        }
        return cls(path, dict(settings))

    def frame(self) -> pd.DataFrame:
        return pd.read_csv(self.path)

    @property
    def arguments(self) -> list[str]:
        settings = {"path": self.path, **self.settings}
        return ["dataset=log", *(f"dataset.{name}={value}" for name, value in settings.items())]


def repeat_purchases(as_of: str | None = None) -> LogSource:
    """The Complete Journey (84.51): a first purchase, and whether it is repeated in 60 days."""
    return LogSource(
        path=str(data_folder("repeat_purchases") / "log.parquet"),
        click_time="first_purchase",
        conversion_time="repeat_purchase",
        categorical=[
            "household_id",
            "product_id",
            "store_id",
            "department",
            "brand",
            "product_category",
        ],
        numeric=["quantity", "spend", "discount"],
        as_of=as_of,
        window="60d",
        observed_until="2018-01-01",
    )
