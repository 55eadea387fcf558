"""How close `defcvr forecast` comes to what then happened, and how often its intervals hold it.

    python benchmarks/forecast_accuracy.py synthetic [--worlds 12] [--method auto]
    python benchmarks/forecast_accuracy.py repeat_purchases [--method auto]

The second reads `$DEFCVR_DATA/repeat_purchases/log.parquet`. Coverage counts only groups with at
least one conversion expected still, since the others are covered by construction.
"""

import argparse
from typing import Any

import numpy as np

from defcvr import presets
from defcvr.analyses.forecast import Forecast, forecast_with
from defcvr.analyses.training import train
from defcvr.data.logs import ClickSource, LogSource, SyntheticLogSource
from defcvr.files import data_folder
from defcvr.reports.tables import ReportTable

SCENARIOS: dict[str, dict[str, Any]] = {
    "exponential": {},
    "log-normal, to the day": {"delay_shape": "lognormal", "resolution": "day"},
    "two peaks": {"delay_shape": "two_peaks"},
    "drifting rate": {"drift": 0.5},
    "no mature click": {"days": 28},
    "rare conversions": {"base_rate": 0.02},
}
CUTOFFS = ("2017-08-01", "2017-09-01", "2017-10-01", "2017-11-01")


def forecasts(source: ClickSource, method: str, by: str) -> tuple[Forecast, Forecast]:
    model = train(source, presets.compose(method))[2].model
    return forecast_with(model, source), forecast_with(model, source, by)


def outcome(daily: Forecast, grouped: Forecast) -> dict[str, list[float]]:
    """The relative error of the conversions to come, and whether each interval held."""
    total = daily.total
    return {
        "Error": [total["to_come"] / (total["actual"] - total["observed"]) - 1],
        "Total covered": [total["lower"] <= total["actual"] <= total["upper"]],
        "Days covered": covered(daily),
        "Groups covered": covered(grouped),
    }


def covered(forecast: Forecast) -> list[float]:
    observed, expected, lower, upper = map(np.asarray, forecast.table.columns[2:])
    inside = (lower <= forecast.actual) & (forecast.actual <= upper)
    return inside[expected - observed >= 1].tolist()


def table(outcomes: dict[str, list[dict[str, list[float]]]], caption: str) -> str:
    outcomes = outcomes | {"all": [one for several in outcomes.values() for one in several]}
    names = list(outcomes["all"][0])
    rows = [
        [label, len(several), *(np.mean([x for one in several for x in one[n]]) for n in names)]
        for label, several in outcomes.items()
    ]
    formats = dict.fromkeys(names, ".1%") | {"Error": "+.1%"}
    return ReportTable(["", "Forecasts", *names], rows, caption, formats=formats).text()


def synthetic(method: str, worlds: int, first: int, rows: int) -> str:
    outcomes = {}
    for number, (name, settings) in enumerate(SCENARIOS.items()):
        seeds = range(first + number * worlds, first + (number + 1) * worlds)
        sources = (
            SyntheticLogSource.of({"rows": rows, "days": 90, "world": s} | settings) for s in seeds
        )
        outcomes[name] = [outcome(*forecasts(source, method, "campaign")) for source in sources]
    return table(outcomes, f"Synthetic logs of {rows:,} rows; {method}; groups are campaigns")


def repeat_purchases(method: str) -> str:
    source = LogSource(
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
        window="60d",
        observed_until="2018-01-01",
    )
    outcomes = {}
    for cutoff in CUTOFFS:
        daily, grouped = forecasts(source.replace(as_of=cutoff), method, "product_category")
        print(cutoff, daily.verdict(), *daily.hindsight(), *daily.warnings, flush=True)
        outcomes[cutoff] = [outcome(daily, grouped)]
    return table(outcomes, f"The Complete Journey (84.51); {method}; groups are product categories")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("log", choices=["synthetic", "repeat_purchases"])
    parser.add_argument("--method", default="auto")
    parser.add_argument("--worlds", type=int, default=12, help="logs for each scenario")
    parser.add_argument("--first", type=int, default=1000, help="the seed of the first log")
    parser.add_argument("--rows", type=int, default=40_000)
    given = parser.parse_args()
    if given.log == "synthetic":
        print(synthetic(given.method, given.worlds, given.first, given.rows))
    else:
        print(repeat_purchases(given.method))
