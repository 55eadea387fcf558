"""Who starts the processes of a fit: Lightning itself, torchrun, or SLURM's `srun`."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from pytorch_lightning.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)

from defcvr.config.trainer import TrainerConfig
from defcvr.errors import DefcvrError, counted


def environments(config: TrainerConfig) -> list[ClusterEnvironment]:
    """The plugin for a `Trainer`, or none if Lightning may choose."""
    if not config.distributed:  # It must not take a surrounding job's tasks for its peers.
        return [LightningEnvironment()]
    is_slurm = "SLURM_JOB_ID" in os.environ or "SLURM_NTASKS" in os.environ
    if not is_slurm or TorchElasticEnvironment.detect():
        return []
    # Lightning goes by SLURM_NTASKS, which is also set in a batch script that runs only once.
    tasks = int(os.getenv("SLURM_STEP_NUM_TASKS", "1"))
    if "NODE_RANK" in os.environ or tasks == config.num_nodes == 1:
        return [LightningEnvironment()]
    if tasks == config.processes and os.getenv("SLURM_NTASKS_PER_NODE") == str(config.devices):
        return [SLURMEnvironment(auto_requeue=False)]  # Its checkpoints would not be ours.
    raise DefcvrError(
        f"SLURM started {counted(tasks, 'task')}, and the trainer needs {config.devices} on each "
        f"of {counted(config.num_nodes, 'node')}. Start it with `srun --nodes={config.num_nodes} "
        f"--ntasks-per-node={config.devices}`, or change trainer.devices and trainer.num_nodes."
    )


@contextmanager
def without_hpc_checkpoints() -> Iterator[None]:
    """Under SLURM, Lightning resumes from any `hpc_ckpt_*.ckpt` in its folder, whoever wrote it.

    Its documented way to turn that off is to name the job `bash`.
    """
    if not SLURMEnvironment.detect():
        yield
        return
    name, os.environ["SLURM_JOB_NAME"] = os.getenv("SLURM_JOB_NAME", ""), "bash"
    try:
        yield
    finally:
        os.environ["SLURM_JOB_NAME"] = name
