"""Timing calls and whole processes."""

import json
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

Result = TypeVar("Result")

# A process inherits its parent's peak memory figure, so a small one stands in between.
_METER = """
import resource, subprocess, sys, time
start = time.perf_counter()
assert subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL).returncode in (0, 3)  # 3: alerts
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


@dataclass(frozen=True)
class Cost:
    seconds: float
    gigabytes: float


def timed(call: Callable[[], Result], repeats: int = 1) -> tuple[float, Result]:
    """The median time of the calls, and the last one's result."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = call()
        times.append(time.perf_counter() - start)
    return sorted(times)[repeats // 2], result


def python(*arguments: Any) -> Cost:
    """The wall time and the peak resident memory of a new interpreter."""
    command = [sys.executable, "-c", _METER, sys.executable, *map(str, arguments)]
    seconds, peak = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.split()
    return Cost(float(seconds), int(peak) * (1 if sys.platform == "darwin" else 1024) / 1e9)


def defcvr(*arguments: Any) -> Cost:
    return python("-m", "defcvr", *arguments)


def metrics(run: Path) -> dict[str, float]:
    return json.loads((run / "metrics.json").read_text())
