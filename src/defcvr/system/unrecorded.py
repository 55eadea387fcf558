"""Tells defcvr's files by their content, in a folder that has no manifest, as in version 0.1.

The folder must bear one of the command's marks, and the file must look like what it wrote.
"""

import re
from fnmatch import fnmatchcase
from pathlib import Path

_HEAD = 2**16
_ITSELF = ""
_CONFIG, _HYDRA, _PAGE = ".hydra/config.yaml", ".hydra/hydra.yaml", "report.html"
_KEY = rb'\A\{\s*"key": "[0-9a-f]{16}"'
_STUDY = rb'\A\{"format": 1, "study": '
_POLICY = rb"content=\"default-src 'none'; img-src data:; style-src 'unsafe-inline'\""
_LATEX = rb"\\smallskip\\sbox0"
_TITLES = {
    "audit": rb"<title>Audit of a click log<",
    "backtest": rb"<title>Backtest of a delay correction<",
    "forecast": rb"<title>Forecast of conversions<",
}

_Evidence = dict[str, bytes]
"""A pattern to find at the start of each file."""

_MARKS: dict[str, _Evidence] = {  # Any one will do.
    "train": {"job.json": _KEY + rb',\s*"trial"', _CONFIG: rb"_weight_decay: .*\s+metrics:"},
    "sweep": {"multirun.yaml": rb"usage: defcvr "},
    "compare": {"study.json": _STUDY, "job.json": _KEY + rb"\s*\}", _HYDRA: rb"name: compare\b"},
    "report": {"tests.csv": rb"\A.*\bmetric,baseline,seeds,difference,p,p_holm\b"},
    **{name: {_PAGE: title, _HYDRA: b"name: " + name.encode()} for name, title in _TITLES.items()},
}
_CONFIGS = {
    name: {_CONFIG: rb"imputation_weight_decay: |negative_delay: |published_source: "}
    for name in (_CONFIG, _HYDRA, ".hydra/overrides.yaml")
}
_JOB = {"job.json": {_ITSELF: _KEY}, "records.json": {_ITSELF: rb'\A\{"format": 1, "records": '}}
_MODEL = {"model/model.json": rb'\A\{"format": \d+, "about": \{"defcvr"'}
_FIGURE = {_ITSELF: rb"\A(%PDF|.PNG)", _PAGE: _POLICY}
_FILES: dict[str, dict[str, _Evidence]] = {  # All must hold.
    "train": {
        **_CONFIGS,
        **_JOB,
        "metrics.csv": {_ITSELF: rb"\Aepoch,train/loss,val/log_loss,"},
        "metrics.json": {_ITSELF: rb'"time/fit_s": '},
        "predictions.parquet": {_ITSELF: rb"\APAR1", "metrics.json": rb'"test/log_loss": '},
        "model/model.json": _MODEL,
        "model/weights.safetensors": _MODEL,
    },
    "sweep": {"multirun.yaml": {}},
    "compare": {
        **_CONFIGS,
        **_JOB,
        "study.json": {_ITSELF: _STUDY},
        "predictions.parquet": {_ITSELF: rb"\APAR1", "job.json": _KEY},
    },
    "report": {
        _PAGE: {_ITSELF: _POLICY + rb">\s*(?!" + b"|".join(_TITLES.values()) + rb")<title>"},
        "tests.csv": {},
        "results.csv": {_ITSELF: rb"\Amethod,seed\b"},
        "table.md": {_ITSELF: rb"\| -+ \|.* -+: \|", "table.tex": _LATEX},
        "table.tex": {_ITSELF: _LATEX},
        **{
            f"figures/{name}.p[nd][gf]": _FIGURE
            for name in ("scores", "scores_*", "reliability", "delay", "tuning")
        },
    },
    "audit": {
        **_CONFIGS,
        _PAGE: {_ITSELF: _TITLES["audit"]},
        "metrics.json": {_ITSELF: rb'"window_days": .*\s+"raw_cvr": '},
        "by_day.csv": {_ITSELF: rb"\Adate,clicks,conversions,arrived,raw_cvr,"},
    },
    "backtest": {
        **_CONFIGS,
        _PAGE: {_ITSELF: _TITLES["backtest"]},
        "results.csv": {_ITSELF: rb"\Amethod,cutoff,"},
        "segments.csv": {_ITSELF: rb"\Amethod,segment,clicks,actual,predicted,"},
    },
    "forecast": {
        **_CONFIGS,
        _PAGE: {_ITSELF: _TITLES["forecast"]},
        "metrics.json": {_ITSELF: rb'"upper": .*\s+"to_come": '},
        "forecast.csv": {_ITSELF: rb"\A.*,clicks,observed,expected,lower,upper\b"},
    },
}


def names(command: str) -> list[str]:
    """The fixed names that the command may have written."""
    return [name for name in _FILES.get(command, {}) if "[" not in name]


def made_by(command: str, folder: Path, name: str) -> bool:
    def holds(file: str, pattern: bytes) -> bool:
        if not (path := folder / (file or name)).is_file():
            return False
        with path.open("rb") as opened:
            return re.search(pattern, opened.read(_HEAD)) is not None

    return any(holds(*mark) for mark in _MARKS.get(command, {}).items()) and any(
        fnmatchcase(name, known) and all(holds(*each) for each in evidence.items())
        for known, evidence in _FILES[command].items()
    )
