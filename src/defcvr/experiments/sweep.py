"""A sweep's folder, and its jobs fused into as few fits as their settings allow."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from defcvr.errors import DefcvrError
from defcvr.experiments.jobs import Job
from defcvr.experiments.resuming import unfinished
from defcvr.reports.records import RECORDS_FILE
from defcvr.system.files import write_text
from defcvr.system.folders import OutputFolder
from defcvr.system.threads import cores

_CONFIG_FILE = "multirun.yaml"
_MOST_TRIALS = 64
"""A larger fit is no faster per trial, and more is lost if it is interrupted."""
_FEWEST_TRIALS = 16
"""A fit is split to use idle cores only down to this size, below which each step is overhead."""


@contextmanager
def sweep_folder(folder: Path, config: str) -> Iterator[None]:
    """Locks the folder. An earlier sweep's config is replaced only if this sweep ends."""
    with OutputFolder(folder, "sweep", [_CONFIG_FILE]) as output:

        def save() -> None:
            with output.replacing() as staged:
                write_text(staged / _CONFIG_FILE, config)

        if not any(folder.glob(f"*/{RECORDS_FILE}")):
            save()  # An interrupted sweep shows how to resume it.
        yield
        save()


def missing_fits(jobs: Sequence[Job]) -> list[list[Job]]:
    """The jobs that have yet to run, in lists that can each be trained as one fit."""
    if len({job.folder for job in jobs}) < len(jobs):
        raise DefcvrError("Jobs would share a folder. Let hydra.sweep.subdir differ between them.")
    experiments: dict[str, list[Job]] = {}
    for job in unfinished(jobs):
        experiments.setdefault(job.experiment.key(), []).append(job)
    fits = []
    for alike in experiments.values():
        to_fill_cores = min(cores() // len(experiments), len(alike) // _FEWEST_TRIALS)
        count = max(math.ceil(len(alike) / _MOST_TRIALS), to_fill_cores)
        fits += [alike[start::count] for start in range(count)]
    # A worker keeps its latest draw of the data, so fits on the same draw should follow each other.
    return sorted(fits, key=lambda fit: (repr(fit[0].experiment.source), fit[0].trial.seed))
