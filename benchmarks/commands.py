"""Every command, the Python API and every family of methods, on a small and a large input."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import pandas as pd

import defcvr as api
from benchmarks.inputs import LogFile
from benchmarks.timing import defcvr, timed
from defcvr.config import presets
from defcvr.config.trial import Trial
from defcvr.data.logs import SyntheticLogSource
from defcvr.data.ratings import SyntheticSource
from defcvr.estimators import fit
from defcvr.reports.tables import ReportTable

_SIZES = (20_000, 1_000_000)
_COLUMNS = [f"{rows:,} rows, s" for rows in _SIZES]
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
    small, large = (_commands(scratch / str(rows), rows) for rows in _SIZES)
    rows = [[name, seconds, large[name]] for name, seconds in small.items()]
    yield ReportTable(
        ["interface", *_COLUMNS],
        rows,
        "Each interface on a synthetic CSV log",
        formats=dict.fromkeys(_COLUMNS, ".2f"),
    )


def _commands(folder: Path, rows: int) -> dict[str, float]:
    log = LogFile.write(folder / "clicks.csv", rows, interactions=0.5)
    data, model = log.arguments, f"model={folder}/train/model"
    lines = {
        "--help": ["--help"],
        "train": ["train", *data],
        "train, logreg, 6 jobs": ["train", "method=logreg", "grid=quick", *data],
        "predict": ["predict", model, f"input={log.path}", f"output={folder}/scored.csv"],
        "audit": ["audit", *data],
        "backtest": ["backtest", *data[:-1]],
        "forecast": ["forecast", *data],
        "export, ONNX": ["export", model, f"output={folder}/model.onnx"],
        "export, weights": ["export", *data, f"output={folder}/weights.parquet"],
        "compare": ["compare", "study.methods=[logreg,logreg_dfm]", "study.seeds=2", *data],
        "report": ["report", f"{folder}/compare"],
    }
    times = {
        f"defcvr {name}": defcvr(*line, f"hydra.run.dir={folder}/{name.replace(', ', '-')}").seconds
        for name, line in lines.items()
    }
    clicks, estimator = pd.read_csv(log.path), api.CVRModel(**log.settings)
    times["CVRModel.fit"] = timed(partial(estimator.fit, clicks))[0]
    times["CVRModel.predict"] = timed(partial(estimator.predict, clicks))[0]
    times["defcvr.audit"] = timed(partial(api.audit, clicks, **log.settings))[0]
    return times


def families(scratch: Path) -> Iterator[ReportTable]:
    ratings = [
        SyntheticSource(users=rows // 20, items=1000, rows=rows, test_items=10) for rows in _SIZES
    ]
    logs = [SyntheticLogSource(rows=rows, days=60, window="14d", mean_delay=4) for rows in _SIZES]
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
