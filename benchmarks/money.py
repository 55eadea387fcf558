"""How well `defcvr forecast` and `predict` tell value, net of refunds, and days of arrival."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import defcvr
from benchmarks.real_logs import indexed_logs
from defcvr.analyses.forecast_result import Forecast
from defcvr.cohorts.pending import TAILS
from defcvr.data.logs import SyntheticLogSource
from defcvr.reports.tables import ReportTable

SCENARIOS: dict[str, dict[str, Any]] = {
    "plain": {},
    "heavy tail": {"value_spread": 1.6},
    "Pareto tail (index 1.7)": {"value_spread": 0, "pareto": 1.7},
    "log-normal delays, to the day": {"delay_shape": "lognormal", "resolution": "day"},
    "two peaks, window of 14 days": {"delay_shape": "two_peaks", "window": "14d", "mean_delay": 4},
    "rare conversions": {"base_rate": 0.02},
    "quiet weekends": {"weekends": True},
    "one campaign halved": {"slump": 35 + 14},
}
_WORLDS, _DAYS, _CUTOFF = 20, 70 + 35, "2024-03-11"
_LOG = {
    "click_time": "clicked_at",
    "conversion_time": "bought_at",
    "categorical": ["campaign", "device"],
    "numeric": ["price"],
    "value": "order_value",
    "refund_time": "refunded_at",
    "refund_value": "refund_value",
    "refund_window": "14d",
    "as_of": _CUTOFF,
}
_WEEK, _REFUND_DAYS = pd.Timedelta(days=7), 30


def shop(world: int, pareto: float = 0, weekends: bool = False, **settings: Any) -> pd.DataFrame:
    """A synthetic log with its truth, and the settings to read it by in `attrs`."""
    shape = {
        "rows": 70_000,
        "days": _DAYS,
        "cardinalities": [6, 3],
        "base_rate": 0.1,
        "signal": 0.6,
    }
    source = SyntheticLogSource.of(
        shape | settings | {"money": True, "refund_window": "14d", "world": world}
    )
    log, random = source.frame(np.inf, truth=True).to_pandas(), np.random.default_rng(world)
    if pareto:
        factor = (1 + random.pareto(pareto, len(log))) * (pareto - 1) / pareto
        log[["order_value", "refund_value"]] = log[["order_value", "refund_value"]].mul(
            factor, axis=0
        )
    if weekends:  # Half of a weekend's orders wait for two days, if the window lets them.
        waits = (log["bought_at"].dt.weekday > 4) & (random.random(len(log)) < 0.5)
        waits &= log["bought_at"] - log["clicked_at"] < pd.Timedelta(days=27)
        log.loc[waits, ["bought_at", "refunded_at"]] += pd.Timedelta(days=2)
    log.attrs = _LOG | {"window": source.window, "observed_until": "2025-01-01"}
    return log


def _held(table: pd.DataFrame, prefix: str, actual: Any) -> pd.Series:
    return (table[f"{prefix}lower"] <= actual) & (actual <= table[f"{prefix}upper"])


def _outcome(log: pd.DataFrame, model: defcvr.CVRModel) -> tuple[dict[str, list[float]], ...]:
    """Of value by click week, and of conversions by day of arrival. Rows with under one
    conversion to come are left out, since they are covered by construction."""
    weekly = model.forecast(log, by="campaign", every="week", **log.attrs)
    table, total = weekly.table.to_pandas(), weekly.total
    open_rows = table["expected"] - table["observed"] >= 1
    halved = [c for c in weekly.changes if c.segment == {"campaign": "campaign_2"} and c.is_bad]
    value = {
        "Error in the total": [(total["value"] / total["actual_value"] - 1)],
        "Error uncorrected": [total["value_observed"] / total["actual_value"] - 1],
        "Total covered": [total["value_lower"] <= total["actual_value"] <= total["value_upper"]],
        "Rows covered": _held(table, "value_", weekly.actual_value)[open_rows].tolist(),
        "Campaign 2 said to fall": [bool(halved)],
        "Other change reported": [len(weekly.changes) > len(halved)],
    }
    daily = model.forecast(log, by="campaign", axis="arrival", **log.attrs)
    table, later = (
        daily.table.to_pandas(),
        log[log["clicked_at"] >= _CUTOFF].dropna(subset="bought_at"),
    )
    came = later.groupby(["campaign", later["bought_at"].dt.strftime("%Y-%m-%d")]).size()
    future = came.reindex(
        pd.MultiIndex.from_frame(table[["campaign", "period"]]), fill_value=0
    ).to_numpy()
    week = (
        table["period"]
        .between(_CUTOFF, str((pd.Timestamp(_CUTOFF) + _WEEK).date()), "left")
        .to_numpy()
    )
    bounds, actual = (
        np.quantile(daily.draws(of="total")[:, week].sum(1), TAILS),
        daily.actual + future,
    )
    open_rows = table["expected"] - table["observed"] >= 1
    arrival = {
        "Error in next week": [table["total"][week].sum() / actual[week].sum() - 1],
        "Next week covered": [bounds[0] <= actual[week].sum() <= bounds[1]],
        "Days, clicks made": _held(table, "", daily.actual)[open_rows].tolist(),
        "Days, new clicks": _held(table, "future_", future)[table["future"] >= 1].tolist(),
        "Days' value": _held(table, "value_", daily.actual_value)[open_rows].tolist(),
    }
    return value, arrival


def _table(outcomes: dict[str, list[dict[str, list[float]]]], caption: str) -> ReportTable:
    outcomes = outcomes | {"all": [one for several in outcomes.values() for one in several]}
    names = list(outcomes["all"][0])
    rows = [
        [label, *(np.mean([x for one in several for x in one[name]]) for name in names)]
        for label, several in outcomes.items()
    ]
    formats = {name: "+.1%" if name.startswith("Error") else ".0%" for name in names}
    return ReportTable(["", *names], rows, caption, formats=formats)


def synthetic(scratch: Path, worlds: int = _WORLDS, first: int = 3000) -> Iterator[ReportTable]:
    outcomes = {}
    for number, (name, settings) in enumerate(SCENARIOS.items()):
        logs = (shop(first + number * worlds + at, **settings) for at in range(worlds))
        outcomes[name] = [
            _outcome(log, defcvr.CVRModel("logreg_dfm", **log.attrs).fit(log)) for log in logs
        ]
    each = f"{worlds} synthetic logs of each kind"
    for at, what in enumerate(
        ("Net value by campaign and click week", "Conversions by campaign and day of arrival")
    ):
        yield _table(
            {name: [o[at] for o in found] for name, found in outcomes.items()}, f"{what}; {each}"
        )


def per_click(scratch: Path, worlds: int = 3) -> Iterator[ReportTable]:
    """`expected_value` of the next week's clicks, beside the same `cvr` times the mean order."""
    rows = []
    for name in list(SCENARIOS)[:3]:
        scores = []
        for world in range(4000, 4000 + worlds):
            log = shop(world, **SCENARIOS[name])
            model, cutoff = defcvr.CVRModel(**log.attrs).fit(log), pd.Timestamp(_CUTOFF)
            later, known = (
                log[log["clicked_at"].between(cutoff, cutoff + _WEEK)],
                log[log["bought_at"] < cutoff],
            )
            net = (
                known["order_value"].sum()
                - known["refund_value"][known["refunded_at"] < cutoff].sum()
            )
            true = later["true_value"].to_numpy()
            for value in (model.predict_value(later), model.predict(later) * net / len(known)):
                scores += [value.sum() / true.sum() - 1, np.abs(value - true).sum() / true.sum()]
        rows.append([name, *np.reshape(scores, (worlds, -1)).mean(0)])
    names = ["Bias", "Error", "Bias, mean order", "Error, mean order"]
    formats = {name: "+.1%" if name.startswith("Bias") else ".1%" for name in names}
    caption = f"Expected value against the truth; means of {worlds} synthetic logs"
    yield ReportTable(["", *names], rows, caption, formats=formats)


def chain_ladder(triangle: np.ndarray, draws: int = 2000) -> tuple[np.ndarray, np.ndarray]:
    """Each cohort's final total, and draws of it under Mack's model.

    Args:
        triangle: Cumulative, by cohort and age; NaN where not yet known.
    """
    random, final = np.random.default_rng(0), triangle[:, 0].copy()
    drawn = np.tile(final, (draws, 1))
    for before, after in zip(triangle.T, triangle.T[1:], strict=False):
        known, used = ~np.isnan(after), ~np.isnan(after) & (before > 0)
        if not used.any():  # No cohort is this old.
            break
        factor = after[known].sum() / before[known].sum()
        variance = ((after - factor * before)[used] ** 2 / before[used]).sum() / max(
            used.sum() - 1, 1
        )
        factors = random.normal(factor, (variance / before[known].sum()) ** 0.5, (draws, 1))
        moved = random.normal(drawn * factors, (variance * drawn.clip(0)) ** 0.5)
        final, drawn = np.where(known, after, final * factor), np.where(known, after, moved)
    return final, drawn


def _triangle(log: pd.DataFrame, cutoff: pd.Timestamp, window: pd.Timedelta) -> np.ndarray:
    """Of net value, by weeks before the cut-off, the latest first."""
    orders = log[(log["converted_at"] - log["start"] <= window) & (log["converted_at"] < cutoff)]
    late = orders["refunded_at"] - orders["converted_at"]
    refunds = orders[(late <= pd.Timedelta(days=_REFUND_DAYS)) & (orders["refunded_at"] < cutoff)]
    cohorts, ages = (
        _weeks_ago(log["start"], cutoff).max() + 1,
        (window.days + _REFUND_DAYS) // 7 + 2,
    )
    flows = np.zeros((cohorts, ages))
    for rows, time, amount in (
        (orders, "converted_at", orders["value"]),
        (refunds, "refunded_at", -refunds["refund_value"]),
    ):
        cohort = _weeks_ago(rows["start"], cutoff)
        np.add.at(flows, (cohort, cohort - _weeks_ago(rows[time], cutoff)), amount)
    return np.where(np.arange(ages) <= np.arange(cohorts)[:, None], flows.cumsum(1), np.nan)


def _weeks_ago(times: pd.Series, cutoff: pd.Timestamp) -> np.ndarray:
    return ((cutoff - times.dt.normalize()).dt.days.to_numpy() - 1) // 7


def rebuy_rows(
    log: pd.DataFrame, cutoff: str, window: str, forecast: Forecast
) -> Iterator[list[Any]]:
    """Errors are shares of what was still to come; weeks are the latest eight."""
    table, end = forecast.table.to_pandas(), pd.Timestamp(cutoff)
    week = _weeks_ago(pd.to_datetime(table["period"]), end)
    member = week[:, None] == np.arange(week.max() + 1)
    actual, seen = forecast.actual_value @ member, table["value_observed"].to_numpy() @ member
    answers = {
        "defcvr": (table["value"].to_numpy() @ member, forecast.draws(of="value") @ member),
        "chain ladder": chain_ladder(_triangle(log, end, pd.Timedelta(days=int(window[:-1])))),
    }
    due = actual - seen
    for name, (final, draws) in answers.items():
        lower, upper = np.quantile(draws, TAILS, 0)
        low, high = np.quantile(draws.sum(1), TAILS)
        yield [
            cutoff,
            name,
            due.sum(),
            (final - actual).sum() / due.sum(),
            (high - low) / due.sum(),
            "yes" if low <= actual.sum() <= high else "no",
            np.abs(final - actual)[:8].sum() / due[:8].sum(),
            f"{((lower <= actual) & (actual <= upper))[:8].sum()} of 8",
        ]


def rebuy(scratch: Path, cutoffs: Sequence[str] = ()) -> Iterator[ReportTable]:
    real, rows = indexed_logs()["retail_rebuy"], []
    log = pd.read_parquet(real.path)
    money = {"value": "value", "refund_time": "refunded_at", "refund_value": "refund_value"}
    settings = real.settings | money | {"refund_window": f"{_REFUND_DAYS}d", "every": "day"}
    for cutoff in cutoffs or real.cutoffs:
        forecast = defcvr.forecast(log, as_of=cutoff, **settings)
        rows += rebuy_rows(log, cutoff, settings["window"], forecast)
    names = ["To come", "Error", "Interval's width", "Covered", "Weeks' error", "Weeks covered"]
    formats = dict(zip(names, [",.0f", "+.0%", ".0%", "", ".0%"], strict=False))
    caption = "Net value of repeat purchases. Data: Chen, UCI Online Retail"
    yield ReportTable(["Cut-off", "Method", *names], rows, caption, formats=formats)
