"""`auto` and its forecasts on real logs, replayed at the cut-offs that $DEFCVR_DATA/logs lists.

That folder holds a Parquet file for each log, with `start` and `converted_at`, and `index.json`,
which gives each one's `categorical`, `numeric`, `window`, `cutoffs` and `test_period`.
"""

import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from defcvr.analyses.forecast import forecast_with
from defcvr.config import presets
from defcvr.data.logs import LogSource
from defcvr.experiments.evaluation import fit_one
from defcvr.metrics.scores import log_losses
from defcvr.reports.tables import ReportTable
from defcvr.system.files import data_folder

_COLUMNS = ["Skill", "Level error", "Forecast error", "Covered"]


def _figures(source: LogSource, method: str) -> list[float]:
    log = source.open()
    data, fit = log.load(0), fit_one(source, presets.compose(method), log).fit
    assert data.test is not None
    label, cvr = data.test.label, fit.model.cvr(data.test.codes)
    skill = 1 - log_losses(cvr, label).mean() / log_losses(label.mean(), label).mean()
    total = forecast_with(fit.model, log).total
    error = abs(total["to_come"] / (total["actual"] - total["observed"]) - 1)
    covered = total["lower"] <= total["actual"] <= total["upper"]
    return [skill, abs(np.log(cvr.mean() / label.mean())), error, covered]


def replays(scratch: Path) -> Iterator[ReportTable]:
    folder = data_folder("logs")
    logs = json.loads((folder / "index.json").read_text())
    times = {"click_time": "start", "conversion_time": "converted_at"}
    for method in ("auto", "logreg_dfm"):
        rows = []
        for name, settings in logs.items():
            own = {key: value for key, value in settings.items() if key != "cutoffs"}
            source = LogSource.of(own | times | {"path": folder / f"{name}.parquet"})
            figures = [_figures(source.replace(as_of=day), method) for day in settings["cutoffs"]]
            rows.append([name, *np.mean(figures, 0)])
        rows.append(["mean", *np.mean([row[1:] for row in rows], 0)])
        caption = f"{method}, the mean over each log's cut-offs"
        yield ReportTable(["Log", *_COLUMNS], rows, caption, formats=dict.fromkeys(_COLUMNS, ".1%"))
