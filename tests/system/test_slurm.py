"""SLURM, imitated by its variables and by an `sbatch` that keeps the script and refuses it."""

import os
from pathlib import Path
from unittest import mock

import pytest

from cli.commands import SMALL, metrics, run
from defcvr.config.trainer import TrainerConfig
from defcvr.errors import DefcvrError
from defcvr.methods import cluster, trainer
from windows import needs_posix

BATCH = {"JOB_ID": 7, "JOB_NAME": "job", "NTASKS": 1, "PROCID": 0, "LOCALID": 0, "NODEID": 0}
SRUN = BATCH | {"NTASKS": 4, "STEP_NUM_TASKS": 4, "NTASKS_PER_NODE": 4}


@pytest.fixture
def slurm():
    def enter(variables):
        os.environ.update({f"SLURM_{name}": str(value) for name, value in variables.items()})

    with mock.patch.dict(os.environ):  # Lightning writes to it.
        yield enter


@pytest.mark.parametrize(
    ("variables", "started_by_slurm"),
    [
        (BATCH, False),
        (BATCH | {"STEP_NUM_TASKS": 1}, False),
        (BATCH | {"NTASKS": 4, "NTASKS_PER_NODE": 4}, False),  # The script has no `srun`.
        (SRUN, True),
    ],
)
def test_four_devices_are_four_processes(slurm, variables, started_by_slurm):
    slurm(variables)
    with cluster.without_hpc_checkpoints():
        strategy = trainer._trainer(TrainerConfig(devices=4), [], None).strategy
    assert strategy.world_size == 4
    assert strategy.cluster_environment.creates_processes_externally == started_by_slurm


@pytest.mark.parametrize(
    ("variables", "config"),
    [
        (SRUN, TrainerConfig(devices=2)),
        (SRUN | {"NTASKS_PER_NODE": 2}, TrainerConfig(devices=4)),
        (BATCH, TrainerConfig(devices=2, num_nodes=2)),
    ],
)
def test_another_number_of_tasks_is_refused(slurm, variables, config):
    slurm(variables)
    with pytest.raises(DefcvrError, match=f"srun --nodes=. --ntasks-per-node={config.devices}"):
        cluster.environments(config)


def test_a_strangers_checkpoint_is_not_loaded(slurm):
    line = ["train", "method=mf", *SMALL, "trainer.max_epochs=1"]
    run(*line, "hydra.run.dir=alone")
    slurm(BATCH)
    Path("hpc_ckpt_1.ckpt").write_text("another job's")
    run(*line, "hydra.run.dir=job")
    assert metrics("job")["test/auc"] == metrics("alone")["test/auc"]
    assert os.environ["SLURM_JOB_NAME"] == "job"


@needs_posix
@pytest.mark.parametrize(
    ("settings", "asked"),
    [
        ("trainer=cpu", []),
        ("trainer=gpu", ["--gpus-per-node=1"]),
        ("trainer=gpu hydra.launcher.via.gres=gpu:h100:1", ["--gres=gpu:h100:1"]),
    ],
)
def test_a_sweep_asks_for_the_gpu_that_it_needs(settings, asked, monkeypatch):
    submitit = pytest.importorskip("submitit")
    Path("bin").mkdir()
    for name in ("sbatch", "srun"):
        Path("bin", name).write_text('#!/bin/sh\ncp "$1" submitted\nexit 1\n')
        Path("bin", name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path('bin').absolute()}{os.pathsep}{os.environ['PATH']}")
    with pytest.raises(submitit.core.utils.FailedJobError):
        run("train", "-m", "method=mf", *SMALL, "hydra/launcher=fused_slurm", *settings.split())
    options = Path("submitted").read_text().split()
    assert [word for word in options if word.startswith(("--gpus", "--gres"))] == asked
