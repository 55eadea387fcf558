"""Running the command line, and reading what it wrote."""

import csv
import json
import shutil
import sysconfig
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from defcvr.cli.main import main
from samples import RATINGS

ROOT = Path(__file__).parents[2]
PROGRAM = [shutil.which("defcvr", path=sysconfig.get_path("scripts"))]
SMALL = [f"dataset.{key}={value}" for key, value in RATINGS.items()]


def run(*arguments):
    main([str(argument) for argument in arguments])


def error(*arguments):
    """The message with which a command fails."""
    with pytest.raises(SystemExit) as stop:
        run(*arguments)
    assert str(stop.value.code).startswith("defcvr: error: ")
    return stop.value.code


def metrics(folder):
    return json.loads(Path(folder, "metrics.json").read_text())


def cvr(folder):
    return pq.read_table(Path(folder, "predictions.parquet"))["cvr"].to_numpy()


def results(folder):
    with Path(folder, "results.csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file))
