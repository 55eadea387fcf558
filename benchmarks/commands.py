"""Every command, the Python API and every family of methods, on small and large inputs."""

import shutil
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import defcvr as api
from benchmarks.inputs import LogFile
from benchmarks.timing import defcvr, timed
from defcvr.config import presets
from defcvr.config.trial import Trial
from defcvr.data.logs import SyntheticLogSource
from defcvr.data.ratings import SyntheticSource
from defcvr.estimators import fit
from defcvr.reports.tables import ReportTable
from defcvr.system.files import cache_folder

_SIZES = (20_000, 1_000_000)
_COLUMNS = [f"{rows:,} rows, s" for rows in _SIZES]
_SMALL = {"rows": 50_000, "cardinalities": [100, 3, 12, 200], "interactions": 0.5}
_TENFOLD = {
    "rows": {"rows": 500_000},
    "columns": {"cardinalities": [100, 3, 12, 200] * 10, "numeric_features": 10},
    "segments": {"cardinalities": [1000, 3, 12, 200]},
}
_ON_RATINGS = (
    "mf",
    "ipsdef",
    "asips",
    "drjldef",
    "dfm_weibull",
    "stabledr",
    "tdrcl",
    "escm2_dr",
    "auto",
)
_ON_LOGS = (
    "logreg",
    "logreg_dfm",
    "logreg_piecewise",
    "logreg_nodef",
    "logreg_fsiw",
    "logreg_nndf",
    "mlp",
    "ffm_fsiw",
    "auto",
)


def commands(scratch: Path) -> Iterator[ReportTable]:
    """The commands on a log, and the same from Python. Each trains on, or reads, the whole log."""
    logs = [LogFile.write(scratch / f"{rows}.csv", rows, interactions=0.5) for rows in _SIZES]
    in_python, lines = [], []
    for log in logs:
        own = calls(log.frame(), log.settings)
        in_python.append({name: timed(call)[0] for name, call in own.items()})
        lines.append(_timed_lines(log, _questions(log)))
    for title, (small, large) in {"Commands": lines, "Python calls on pandas": in_python}.items():
        yield ReportTable(
            ["", *_COLUMNS, "over train"],
            [[name, small[name], large[name], large[name] / large["train"]] for name in small],
            f"{title}, on a synthetic CSV log",
            formats=dict.fromkeys([*_COLUMNS, "over train"], ".2f"),
        )


def _questions(log: LogFile) -> dict[str, list[str]]:
    whole, folder = log.arguments[:-1], log.path.with_suffix("")
    model, by = f"model={folder}/earlier/model", "by=campaign"
    defcvr("train", *log.arguments, f"hydra.run.dir={folder}/earlier")
    return {
        "train": ["train", *whole],
        "predict": ["predict", model, f"input={log.path}", f"output={folder}/scored.csv"],
        "audit": ["audit", *whole],
        "backtest": ["backtest", *whole],
        "forecast": ["forecast", *whole, by, "every=week"],
        "abtest": ["abtest", *whole, "arm=device", "control=device_1"],
        "monitor": ["monitor", model, *whole[:2], by],
        "explain": ["explain", model],
    }


def tools(scratch: Path) -> Iterator[ReportTable]:
    """The other commands, most of which import torch."""
    times = []
    for rows in _SIZES:
        log = LogFile.write(scratch / f"{rows}.csv", rows, interactions=0.5)
        data, folder = log.arguments, log.path.with_suffix("")
        defcvr("train", *data, f"hydra.run.dir={folder}/auto")
        lines = {
            "--help": ["--help"],
            "simulate": ["simulate", f"dataset.rows={rows}", f"output={folder}/simulated.csv"],
            "train, logreg, 6 jobs": ["train", "method=logreg", "grid=quick", *data],
            "stream, by day": ["stream", *data[:-1], "stream.step=1d"],
            "export, ONNX": ["export", f"model={folder}/auto/model", f"output={folder}/a.onnx"],
            "export, weights": ["export", *data, f"output={folder}/weights.parquet"],
            "compare": ["compare", "study.methods=[logreg,logreg_dfm]", "study.seeds=2", *data],
            "report": ["report", f"{folder}/compare"],
        }
        times.append(_timed_lines(log, lines))
    yield ReportTable(
        ["", *_COLUMNS],
        [[name, seconds, times[1][name]] for name, seconds in times[0].items()],
        "Further commands, on a synthetic CSV log",
        formats=dict.fromkeys(_COLUMNS, ".2f"),
    )


def _timed_lines(log: LogFile, lines: Mapping[str, list[str]]) -> dict[str, float]:
    """Each from an empty cache."""
    times = {}
    for name, line in lines.items():
        shutil.rmtree(cache_folder(), ignore_errors=True)
        folder = log.path.with_suffix("") / name.replace(", ", "-").replace(" ", "-")
        times[name] = defcvr(*line, f"hydra.run.dir={folder}").seconds
    return times


def calls(clicks: Any, settings: Mapping[str, Any]) -> dict[str, Callable[[], object]]:
    """The Python calls on a `LogFile`. Those of a stored model use one trained up to `as_of`."""
    whole = {name: value for name, value in settings.items() if name != "as_of"}
    model = api.CVRModel(**settings).fit(clicks)
    return {
        "train": partial(api.CVRModel(**whole).fit, clicks),
        "predict": partial(model.predict, clicks),
        "audit": partial(api.audit, clicks, **whole),
        "backtest": partial(api.backtest, clicks, by="campaign", **whole),
        "forecast": partial(api.forecast, clicks, by="campaign", every="week", **whole),
        "abtest": partial(api.abtest, clicks, arm="device", control="device_1", **whole),
        "monitor": partial(model.monitor, clicks, by="campaign"),
        "explain": model.explain,
    }


def growth(scratch: Path) -> Iterator[ReportTable]:
    """Each Python call on a small log, and on ten times its rows, its columns or its segments."""
    times = {}
    for name, change in {"imports": {"rows": 5000}, "small": {}, **_TENFOLD}.items():
        log = LogFile.write(scratch / f"{name}.csv", **_SMALL | change)
        times[name] = {n: timed(call)[0] for n, call in calls(log.frame(), log.settings).items()}
    yield ReportTable(
        ["", "seconds", *(f"10x {name}" for name in _TENFOLD)],
        [
            [call, seconds, *(times[name][call] / seconds for name in _TENFOLD)]
            for call, seconds in times["small"].items()
        ],
        "A synthetic log of 50,000 rows, 5 columns and 100 segments, and how many times longer "
        "ten times as many take",
        formats={"seconds": ".2f"} | {f"10x {name}": ".1f" for name in _TENFOLD},
    )


def families(scratch: Path) -> Iterator[ReportTable]:
    ratings = [
        SyntheticSource(users=rows // 20, items=1000, rows=rows, test_items=10) for rows in _SIZES
    ]
    logs = [SyntheticLogSource(rows=rows, days=60, window="14d", mean_delay=4) for rows in _SIZES]
    fit(presets.load("mf"), ratings[0].load(0), [Trial()])  # So that no import is timed.
    rows = []
    for kind, sources, names in (("ratings", ratings, _ON_RATINGS), ("log", logs, _ON_LOGS)):
        sets = [source.load(0) for source in sources]
        for name in names:
            times = (timed(partial(fit, presets.load(name), data, [Trial()]))[0] for data in sets)
            rows.append([name, kind, *times])
    yield ReportTable(
        ["method", "data", *_COLUMNS],
        rows,
        "One fit on synthetic data",
        formats=dict.fromkeys(_COLUMNS, ".2f"),
    )
