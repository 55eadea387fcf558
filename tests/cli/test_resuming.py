"""What counts as finished: after an edit of the user's code, and in folders of release 0.1.0."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import pytest

from cli.commands import ROOT, SMALL, error, results, run
from defcvr.config import presets
from defcvr.config.trainer import TrainerConfig
from defcvr.config.trial import Trial
from defcvr.data.logs import LogSource
from defcvr.data.ratings import SyntheticSource
from defcvr.errors import DefcvrError
from defcvr.experiments import resuming, user_code
from defcvr.experiments.experiment import Experiment
from defcvr.experiments.jobs import Job
from defcvr.system.files import write_texts

STORED = Path(__file__).with_name("release_0_1")
"""The keys and records that 0.1.0 wrote for the commands of `LINES`."""
RATINGS = "dataset.users=60 dataset.items=30 dataset.rows=400 dataset.test_items=10"
LINES = {
    "ratings": f"train -m method=ipsdef,counting,auto {RATINGS}",
    "log": "train -m method=logreg_dfm,logreg_fsiw,counting dataset=synthetic_log "
    "dataset.rows=2000",
    "study": f"compare study.methods=[ipsdef] study.seeds=1 {RATINGS}",
    "own": f"train -m --config-dir mine method=ips_two_waits {RATINGS}",
}


def stored(name):
    """Copies a stored folder, and gives its command."""
    shutil.copytree(STORED / name, name, copy_function=shutil.copyfile)
    return [*LINES[name].split(), "trainer.max_epochs=3", f"hydra.run.dir={name}"]


@pytest.mark.parametrize(
    ("name", "lost"), [("ratings", "1"), ("log", "1"), ("study", "stacks/counting-0")]
)
def test_a_folder_of_the_first_release_opens_and_resumes(name, lost):
    line = stored(name)
    run("report", name)
    before = [float(row["test/log_loss"]) for row in results(name)]
    shutil.rmtree(Path(name, lost))
    kept = {path: path.read_bytes() for path in Path(name).rglob("records.json")}
    run(*line)
    run("report", name)
    assert [float(row["test/log_loss"]) for row in results(name)] == pytest.approx(before, 1e-4)
    assert len(kept) == 2
    assert all(path.read_bytes() == content for path, content in kept.items())
    assert "other settings" in error(*line, "trainer.patience=1")


def test_auto_of_the_first_release_is_not_mixed_with_todays():
    line = stored("ratings")
    line[2] += ",ips,auto"
    assert "ratings/2 was finished by defcvr 0.1.0" in error(*line)


def test_a_log_as_the_first_release_cut_it_is_not_mixed_with_todays():
    Path("clicks.csv").touch()
    experiment = Experiment.of(LogSource(path="clicks.csv"), presets.compose("logreg"))
    old, new = (Job(experiment, Trial(lr=lr), Path(str(lr))) for lr in (1, 2))
    write_texts(old.folder, {"job.json": "", "records.json": ""})
    write_texts(old.folder, {"job.json": json.dumps({"key": resuming._key_of_first_release(old)})})
    assert resuming.unfinished([old]) == []
    with pytest.raises(DefcvrError, match="would not be comparable"):
        resuming.unfinished([old, new])


def test_an_own_class_of_the_first_release_resumes_unless_it_is_newer(capsys, monkeypatch):
    monkeypatch.delitem(sys.modules, "gamma_delay", raising=False)
    shutil.copytree(ROOT / "examples" / "own_method", "mine")
    line, finished = stored("own"), Path("own/0/job.json").stat().st_mtime
    os.utime("mine/gamma_delay.py", (finished - 1, finished - 1))
    run(*line)
    assert "1 already done" in capsys.readouterr().out
    os.utime("mine/gamma_delay.py", (finished + 1, finished + 1))
    assert "code of yours" in error(*line)


FILES = {
    "edited/__init__.py": "import torch\n",
    "edited/base.py": "from defcvr.selection import Selection\nclass Base(Selection):\n  n = 1\n",
    "edited/risks.py": "from .base import Base\nclass Mine(Base): ...\n",
    "edited/unused.py": "",
    "selection/mine.yaml": "_target_: edited.risks.Mine",
}


@pytest.mark.parametrize(
    "command",
    [
        "train -m method=mf selection=mine",
        "compare study.methods=[mf] study.fixed.selection=mine study.seeds=1 grid=none",
    ],
)
def test_results_are_not_reused_once_a_base_class_was_edited(command):
    write_texts(Path("mine"), FILES)
    line = [*command.split(), "-cd", "mine", *SMALL, "trainer.max_epochs=1", "hydra.run.dir=out"]
    run(*line)
    base = FILES["edited/base.py"]
    write_texts(Path("mine"), {"edited/base.py": base + "# Note\n", "edited/unused.py": "n = 2"})
    run(*line)
    write_texts(Path("mine"), {"edited/base.py": base.replace("n = 1", "n = 2")})
    assert "code of yours" in error(*line)


def test_the_users_files_are_found_without_importing_them():
    write_texts(Path(), FILES)
    code = f"""
import sys, {user_code.__name__} as user_code
print(*(file.name for file in user_code.files(["edited.risks.Mine", "torch.nn.Linear"])))
assert not {{"torch", "edited"}} & sys.modules.keys()
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert done.stdout.split() == ["__init__.py", "risks.py", "base.py"]


def test_a_key_moves_with_values_and_not_with_names_or_defaults():
    @dataclass
    class Later(TrainerConfig):
        added: int = 0

    def experiment(**overrides):
        return Experiment.of(SyntheticSource(), presets.compose("counting", overrides))

    usual = experiment()
    assert usual.key() == "51e267e8d57a31e9"  # Stored sweeps hold it.
    assert experiment(method={"_target_": "defcvr.moved.Counting"}).key() == usual.key()
    assert replace(usual, training=Later(checkpoint_seconds=1)).key() == usual.key()
    others = [
        replace(usual, training=Later(added=1)),
        replace(usual, source=SyntheticSource(rows=999)),
        experiment(seed=1),
        experiment(method={"smoothing": 6}),
        experiment(backbone="fm"),
    ]
    assert len({each.key() for each in [usual, *others]}) == 6
