"""Control groups, from copies of the kernel's files, and threads on macOS."""

import builtins
import math
from pathlib import Path

import lightgbm
import pytest
import torch

import defcvr
from defcvr.errors import DefcvrError
from defcvr.system import cgroups, threads
from defcvr.system.memory import available_memory
from user_samples import COLUMNS, exported

VERSION_2 = {
    "cgroup": "0::/slurm/job_7/task_0",
    "mountinfo": "30 24 0:26 / fs rw shared:4 - cgroup2 cgroup2 rw",
    "fs/slurm/memory.max": "9000",
    "fs/slurm/memory.stat": "anon 2000\nfile 6000\nshmem 0",
    "fs/slurm/job_7/memory.max": "5000",
    "fs/slurm/job_7/memory.stat": "anon 900\nfile 3000\nshmem 100",
    "fs/slurm/job_7/cpu.max": "50000 100000",
    "fs/slurm/job_7/task_0/memory.max": "max",
    "fs/slurm/job_7/task_0/cpu.max": "max 100000",
}
VERSION_1 = {  # A container, which sees its own group as the top.
    "cgroup": "4:memory:/docker/abc/job/step\n2:cpu,cpuacct:/docker/abc\n0::/",
    "mountinfo": "40 36 0:36 /docker/abc fs/memory rw - cgroup cgroup rw,memory\n"
    "41 36 0:37 /docker/abc fs/cpu rw - cgroup cgroup rw,cpu,cpuacct\n"
    "42 36 0:38 / fs/unified rw - cgroup2 cgroup2 rw",
    "fs/memory/memory.limit_in_bytes": "9223372036854771712",
    "fs/memory/job/memory.limit_in_bytes": "5000",
    "fs/memory/job/memory.stat": "rss 0\ntotal_cache 3000\ntotal_rss 900\ntotal_shmem 100",
    "fs/cpu/cpu.cfs_quota_us": "50000",
    "fs/cpu/cpu.cfs_period_us": "100000",
}


@pytest.fixture
def kernel(monkeypatch):
    def write(files):
        for name, text in files.items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_text(text + "\n")

    monkeypatch.setattr(cgroups, "_PROCESS", Path())
    monkeypatch.setattr(cgroups, "_groups", cgroups._groups.__wrapped__)
    return write


@pytest.mark.parametrize("files", [VERSION_1, VERSION_2])
def test_the_tightest_limit_above_the_process_counts(kernel, files):
    kernel(files)
    assert (available_memory(), cgroups.cpu_quota(), threads.cores()) == (4000, 0.5, 1)


def test_a_system_without_control_groups_has_no_such_limit(kernel):
    assert cgroups.memory_room() == cgroups.cpu_quota() == math.inf


@pytest.fixture
def macos(monkeypatch):
    """With four cores. It gives the counts of threads that torch is set to."""
    counts = []
    monkeypatch.setattr(threads, "sys", type("sys", (), {"platform": "darwin", "modules": {}}))
    monkeypatch.setattr(threads, "cores", lambda: 4)
    monkeypatch.setattr(torch, "set_num_threads", counts.append)
    threads.sys.modules["lightgbm"] = lightgbm
    return counts


def test_on_macos_lightgbm_has_threads_only_without_torch(macos):
    assert (threads.lightgbm_threads(8), macos) == (4, [])
    threads.sys.modules["torch"] = torch
    assert (threads.lightgbm_threads(8), macos) == (1, [1])


@pytest.mark.parametrize("method", ["lightgbm", "logreg_fsiw"])
def test_on_macos_no_fit_beside_torch_gives_lightgbm_threads(macos, method, monkeypatch):
    def construct(dataset):
        seen.add(dataset.params.get("num_threads"))
        return usual(dataset)

    seen, usual = set(), lightgbm.Dataset.construct
    threads.sys.modules["torch"] = torch
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    monkeypatch.setenv("OMP_NUM_THREADS", "4")
    monkeypatch.setattr(lightgbm.Dataset, "construct", construct)
    defcvr.CVRModel(method, **COLUMNS).fit(exported(rows=1500))
    assert seen == {1}


def test_a_missing_openmp_library_is_named_with_the_remedy(monkeypatch):
    def without_libomp(name, *rest, **more):
        if name.startswith("lightgbm"):
            raise OSError("Library not loaded: @rpath/libomp.dylib")
        return usual(name, *rest, **more)

    usual = builtins.__import__
    monkeypatch.setattr(builtins, "__import__", without_libomp)
    with pytest.raises(DefcvrError, match="brew install libomp"):
        defcvr.CVRModel("lightgbm", **COLUMNS).fit(exported(rows=1500))
