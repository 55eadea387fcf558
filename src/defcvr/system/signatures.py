"""Tells defcvr's files by their content, in a folder that has no manifest, as in version 0.1.

The folder must match the command's signature, and the file its own. A command that is newer than
the manifests needs no entry here.
"""

import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path

_HEAD_BYTES = 2**16
_ITSELF = ""
_CONFIG, _HYDRA, _PAGE = ".hydra/config.yaml", ".hydra/hydra.yaml", "report.html"
_KEY = rb'\A\{\s*"key": "[0-9a-f]{16}"'
_RECORDS = rb'\A\{"format": 1, "records": '
_STUDY = rb'\A\{"format": 1, "study": '
_PAGE_POLICY = rb"content=\"default-src 'none'; img-src data:; style-src 'unsafe-inline'\""
_LATEX = rb"\\smallskip\\sbox0"
_TITLES = {
    "audit": rb"<title>Audit of a click log<",
    "backtest": rb"<title>Backtest of a delay correction<",
    "forecast": rb"<title>Forecast of conversions<",
}

_Signature = dict[str, bytes]
"""By file, a pattern to find near its start. `_ITSELF` stands for the file in question."""

_FOLDER_SIGNATURES: dict[str, _Signature] = {  # One match is enough.
    "train": {"job.json": _KEY + rb',\s*"trial"', _CONFIG: rb"_weight_decay: .*\s+metrics:"},
    "sweep": {"multirun.yaml": rb"usage: defcvr "},
    "compare": {"study.json": _STUDY, "job.json": _KEY + rb"\s*\}", _HYDRA: rb"name: compare\b"},
    "report": {"tests.csv": rb"\A.*\bmetric,baseline,seeds,difference,p,p_holm\b"},
    **{name: {_PAGE: title, _HYDRA: b"name: " + name.encode()} for name, title in _TITLES.items()},
}
_HYDRA_FILES = {
    name: {_CONFIG: rb"imputation_weight_decay: |negative_delay: |published_source: "}
    for name in (_CONFIG, _HYDRA, ".hydra/overrides.yaml")
}
_JOB_FILES = {"job.json": {_ITSELF: _KEY}, "records.json": {_ITSELF: _RECORDS}}
_MODEL = {"model/model.json": rb'\A\{"format": \d+, "about": \{"defcvr"'}
_FIGURE = {_ITSELF: rb"\A(%PDF|.PNG)", _PAGE: _PAGE_POLICY}
_FILE_SIGNATURES: dict[str, dict[str, _Signature]] = {  # All must match.
    "train": {
        **_HYDRA_FILES,
        **_JOB_FILES,
        "metrics.csv": {_ITSELF: rb"\Aepoch,train/loss,val/log_loss,"},
        "metrics.json": {_ITSELF: rb'"time/fit_s": '},
        "predictions.parquet": {_ITSELF: rb"\APAR1", "metrics.json": rb'"test/log_loss": '},
        "model/model.json": _MODEL,
        "model/weights.safetensors": _MODEL,
    },
    "sweep": {"multirun.yaml": {}},
    "compare": {
        **_HYDRA_FILES,
        **_JOB_FILES,
        "study.json": {_ITSELF: _STUDY},
        "predictions.parquet": {_ITSELF: rb"\APAR1", "job.json": _KEY},
    },
    "report": {
        _PAGE: {_ITSELF: _PAGE_POLICY + rb">\s*(?!" + b"|".join(_TITLES.values()) + rb")<title>"},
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
        **_HYDRA_FILES,
        _PAGE: {_ITSELF: _TITLES["audit"]},
        "metrics.json": {_ITSELF: rb'"window_days": .*\s+"raw_cvr": '},
        "by_day.csv": {_ITSELF: rb"\Adate,clicks,conversions,arrived,raw_cvr,"},
    },
    "backtest": {
        **_HYDRA_FILES,
        _PAGE: {_ITSELF: _TITLES["backtest"]},
        "results.csv": {_ITSELF: rb"\Amethod,cutoff,"},
        "segments.csv": {_ITSELF: rb"\Amethod,segment,clicks,actual,predicted,"},
    },
    "forecast": {
        **_HYDRA_FILES,
        _PAGE: {_ITSELF: _TITLES["forecast"]},
        "metrics.json": {_ITSELF: rb'"upper": .*\s+"to_come": '},
        "forecast.csv": {_ITSELF: rb"\A.*,clicks,observed,expected,lower,upper\b"},
    },
}


def file_names(command: str) -> list[str]:
    """The fixed names that the command may have written."""
    return [name for name in _FILE_SIGNATURES.get(command, {}) if "[" not in name]


def made_by(command: str, folder: Path, name: str) -> bool:
    """Whether the file `name` in `folder` looks like the command's output."""

    def matches(signature: _Signature) -> Iterator[bool]:
        for file, pattern in signature.items():
            path = folder / (name if file == _ITSELF else file)
            yield path.is_file() and re.search(pattern, _head(path)) is not None

    if not any(matches(_FOLDER_SIGNATURES.get(command, {}))):
        return False
    known = _FILE_SIGNATURES[command]
    return any(all(matches(known[glob])) for glob in known if fnmatchcase(name, glob))


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_HEAD_BYTES)
