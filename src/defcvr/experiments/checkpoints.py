"""Where a run keeps its checkpoints: `.checkpoints/EXPERIMENT/STACK.ckpt`, by fingerprints."""

import re
from contextlib import suppress
from pathlib import Path

from defcvr.experiments.experiment import Experiment

_FOLDER = ".checkpoints"
_FINGERPRINT = "[0-9a-f]" * 16
_FILE = re.compile(rf"(\.partial-[0-9]+-)?{_FINGERPRINT}\.ckpt")


def folder(run: Path, experiment: Experiment) -> Path:
    return run / _FOLDER / experiment.key()


def remove(run: Path) -> None:
    """Removes those of any experiment. Other tools keep theirs in a folder of the same name."""
    for experiment in [*(run / _FOLDER).glob(_FINGERPRINT)]:
        with suppress(OSError):
            for file in experiment.iterdir():
                if _FILE.fullmatch(file.name):
                    file.unlink()
            experiment.rmdir()
            experiment.parent.rmdir()
