"""Mistakes end in one short message that names the cause."""

import errno
import re
import subprocess
from pathlib import Path

import pytest

from cli.commands import PROGRAM, SMALL, error, metrics, run

MISTAKES = {
    "trian": "Did you mean 'train'",
    "train metod=mf": "no setting 'metod'",
    "train dataset.path=clicks.csv": "add dataset=log",
    "train method=ipsdf": "Did you mean 'ipsdef'",
    "train method=mf lr=-1": "lr=-1 is not valid",
    "train method=mf lr=0.1,0.2": r"lr=0.1,0.2.* -m\b",
    "train method=mf seed=99999999999999999999": "seed=9+ is not valid",
    "train method=mf +backbone.dimm=3": "Did you mean 'dim'",
    "train method=mf backbone.dim=1000000000": r"needs about [\d,.]+ GB",
    "train dataset.users=many": "dataset.users=many",
    "train dataset.delay.distribution=gamma": "choose from exponential",
    "train dataset=coat dataset.path=nowhere": "no Coat data at nowhere",
    "train dataset=yahoo dataset.path=nowhere": "not found in nowhere",
    "train dataset=log dataset.path=nowhere.csv": "nowhere.csv",
    "train method=mf dataset=synthetic_log dataset.rows=500": "exactly two fields",
    "train method=logreg selection=dr dataset=synthetic_log dataset.rows=500": "not observed",
    "train method=auto backbone=mf backbone.biases=false": "backbone.biases=true",
    "train method=mf lr=1e37": "stopped being finite",
    "train --config-dir nowhere": "no config folder",
    "train grid=papr": "Did you mean 'paper'",
    "train -m method=mf lr=0.1,fast": "lr=fast is not valid",
    "train -m seed=range(1000000)": "100,000 jobs",
    "train -m method=mf seed=0,1 hydra.sweep.subdir=same": "share a folder",
    "train -m method=mf seed=0,1 trainer=ddp": "cannot also use trainer=ddp",
    "compare -m": "Only `defcvr train` takes -m",
    "compare study=fsiw dataset=synthetic": "click log",
    "compare study=table1 dataset=synthetic_log": "ratings",
    "compare study.days=3": "needs a click log",
    "compare study.methods=[mff]": "Did you mean 'mf'",
    "compare study.fixed.backbone.dimm=3": "Did you mean 'backbone.dim'",
    "compare study.conditions.lr=0.1": "list of values for 'lr'",
    "compare study.methods=[mf] study.conditions.delay.deadline=[1]": "none of its methods has",
    "compare study.methods=[mf] study.conditions.dataset.rowz=[1]": "Did you mean 'rows'",
    "report nowhere": "no folder nowhere",
}


@pytest.mark.parametrize("line", MISTAKES)
def test_a_mistake_is_named(line):
    message = error(*line.split())
    assert re.search(MISTAKES[line], message)
    assert len(message) < 700


def test_the_program_prints_nothing_but_the_message():
    done = subprocess.run([*PROGRAM, "train", "lr=-1"], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "")
    assert re.fullmatch(r"defcvr: error: lr=-1 is not valid.*\n", done.stderr)


def test_a_full_disk_leaves_no_finished_run(monkeypatch):
    def write_half(path, content):
        with path.open("wb") as file:
            file.write(content[:10])
        raise OSError(errno.ENOSPC, "No space left on device")

    line = "train", "method=mf", *SMALL, "hydra.run.dir=run"
    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", write_half)
        assert "No space left on device" in error(*line)
    assert not [*Path("run").iterdir()]
    run(*line)
    assert metrics("run")["test/auc"] > 0.5
