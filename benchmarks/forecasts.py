"""How close `defcvr forecast` comes to what then happened, and how often its intervals hold it.

Coverage counts only groups with at
least one conversion expected still, since the others are covered by construction.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.inputs import repeat_purchases
from defcvr.analyses.forecast import forecast_with
from defcvr.analyses.forecast_result import Forecast
from defcvr.analyses.forecast_rows import ForecastSettings
from defcvr.config import presets
from defcvr.data.logs import ClickSource, SyntheticLogSource
from defcvr.experiments.evaluation import fit_one
from defcvr.reports.tables import ReportTable

SCENARIOS: dict[str, dict[str, Any]] = {
    "exponential": {},
    "log-normal, to the day": {"delay_shape": "lognormal", "resolution": "day"},
    "two peaks": {"delay_shape": "two_peaks"},
    "drifting rate": {"drift": 0.5},
    "no mature click": {"days": 28},
    "rare conversions": {"base_rate": 0.02},
}
_WORLDS = 20
CUTOFFS = ("2017-08-01", "2017-09-01", "2017-10-01", "2017-11-01")


def forecasts(source: ClickSource, by: str) -> tuple[Forecast, ...]:
    log = source.open()
    model = fit_one(source, presets.compose("auto"), log).fit.model
    return tuple(forecast_with(model, log, ForecastSettings(by=each)) for each in ([], [by]))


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
    observed, expected, lower, upper = map(np.asarray, forecast.table.columns[2:6])
    inside = (lower <= forecast.actual) & (forecast.actual <= upper)
    return inside[expected - observed >= 1].tolist()


def table(outcomes: dict[str, list[dict[str, list[float]]]], caption: str) -> ReportTable:
    outcomes = outcomes | {"all": [one for several in outcomes.values() for one in several]}
    names = list(outcomes["all"][0])
    rows = [
        [label, len(several), *(np.mean([x for one in several for x in one[n]]) for n in names)]
        for label, several in outcomes.items()
    ]
    formats = dict.fromkeys(names, ".1%") | {"Error": "+.1%"}
    return ReportTable(["", "Forecasts", *names], rows, caption, formats=formats)


def synthetic(scratch: Path) -> Iterator[ReportTable]:
    outcomes = {}
    for number, (name, settings) in enumerate(SCENARIOS.items()):
        worlds = range(2000 + number * _WORLDS, 2000 + (number + 1) * _WORLDS)
        sources = (
            SyntheticLogSource.of({"rows": 40_000, "days": 90, "world": w} | settings)
            for w in worlds
        )
        outcomes[name] = [outcome(*forecasts(source, "campaign")) for source in sources]
    yield table(outcomes, "Forecasts on synthetic logs of 40,000 rows; groups are campaigns")


def purchases(scratch: Path) -> Iterator[ReportTable]:
    outcomes = {
        cutoff: [outcome(*forecasts(repeat_purchases(cutoff), "product_category"))]
        for cutoff in CUTOFFS
    }
    yield table(outcomes, "Forecasts of repeat purchases; groups are product categories")
