"""Kills runs at random moments, runs them again, and compares with a run that was left alone."""

import os
import random
import signal
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from benchmarks.inputs import LogFile
from benchmarks.timing import defcvr
from defcvr.reports.tables import ReportTable

_KILLS = 20


def kills(scratch: Path) -> Iterator[ReportTable]:
    log = LogFile.write(scratch / "clicks.csv", 100_000, interactions=0.5)

    def line(name: str) -> list[str]:
        os.environ["DEFCVR_CACHE"] = f"{scratch}/cache-{name}"  # So that filling it is hit too.
        return [
            "train",
            *log.arguments,
            "lr=0.04",  # For gradient descent: Newton steps have no checkpoints.
            "trainer.checkpoint_seconds=0",
            f"hydra.run.dir={scratch}/{name}",
        ]

    def predictions(name: str) -> np.ndarray:
        return np.asarray(pq.read_table(scratch / name / "predictions.parquet")["cvr"])

    seconds = defcvr(*line("whole")).seconds
    moments, killed, resumed, differences = random.Random(0), 0, 0, []
    while killed < _KILLS:
        name = str(len(list(scratch.iterdir())))
        process = subprocess.Popen(
            [sys.executable, "-m", "defcvr", *line(name)], stdout=subprocess.DEVNULL
        )
        try:
            process.wait(moments.uniform(0, seconds))
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGKILL)
            process.wait()
            killed += 1
            resumed += any((scratch / name).rglob("*.ckpt"))
            defcvr(*line(name))
            differences.append(np.abs(predictions(name) - predictions("whole")).max())
    yield ReportTable(
        ["kills", "completed again", "from a checkpoint", "largest change in a CVR"],
        [[killed, len(differences), resumed, float(max(differences))]],
        f"auto lr=0.04 on a synthetic log, killed at random within its {seconds:.0f} s",
    )
