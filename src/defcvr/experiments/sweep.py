"""A sweep's jobs, fused into as few fits as their settings allow."""

import math
from collections.abc import Sequence
from pathlib import Path

from defcvr.errors import DefcvrError
from defcvr.experiments.inputs import inputs_of
from defcvr.experiments.jobs import Job, finished_as
from defcvr.experiments.workers import cores, run_stacks
from defcvr.system.files import fingerprint
from defcvr.system.progress import progress

_MOST_TRIALS = 64
"""A larger stack is no faster per trial, and more is lost if it is interrupted."""
_FEWEST_TRIALS = 16


def is_finished(folder: Path, key: str) -> bool:
    """Whether the folder holds this very work. Another sweep's is never overwritten."""
    if (found := finished_as(folder)) not in (None, key):
        raise DefcvrError(
            f"{folder} holds a finished job with other settings or data. To continue that sweep, "
            "repeat its command; for a new one, choose a new folder."
        )
    return found == key


def missing_stacks(jobs: Sequence[Job]) -> list[list[Job]]:
    """The jobs that have yet to run, grouped by experiment, with each seed's groups together."""
    if len({job.folder for job in jobs}) < len(jobs):
        raise DefcvrError("Jobs would share a folder. Let hydra.sweep.subdir differ between them.")
    groups: dict[str, list[Job]] = {}
    for job in jobs:
        key = job.experiment.key()
        if not is_finished(job.folder, fingerprint(key, job.trial)):
            groups.setdefault(key, []).append(job)
    for group in groups.values():
        inputs = inputs_of(group[0].experiment.source)
        for job in group:
            if job.folder.exists():  # A clash is refused now, not when that job's turn comes.
                job.output(inputs).check()
    stacks = []
    for group in sorted(
        groups.values(), key=lambda g: (repr(g[0].experiment.source), g[0].trial.seed)
    ):
        to_fill_cores = min(cores() // len(groups), len(group) // _FEWEST_TRIALS)
        count = max(math.ceil(len(group) / _MOST_TRIALS), to_fill_cores)
        stacks += [group[start::count] for start in range(count)]
    return stacks


def run_sweep(stacks: Sequence[list[Job]], workers: int | None = None) -> None:
    with progress("Sweep", sum(map(len, stacks))) as advance:
        for place, _ in run_stacks(stacks, [s[0].experiment.training for s in stacks], workers):
            advance(len(stacks[place]))
