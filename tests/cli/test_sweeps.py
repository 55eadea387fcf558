import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
import yaml
from hydra.experimental.callback import Callback

from cli.commands import PROGRAM, SMALL, cvr, error, metrics, results, run
from defcvr.experiments.workers import _start
from defcvr.reports.records import read_records
from windows import needs_posix

SWEEP = ["train", "method=ipsdef", *SMALL, "hydra.sweep.dir=sweep"]


def assert_equals_solo(folder, *settings):
    run("train", "method=ipsdef", *SMALL, *settings, "hydra.run.dir=solo")
    np.testing.assert_allclose(cvr(folder), cvr("solo"), atol=1e-5)
    assert metrics(folder).keys() == metrics("solo").keys()


def test_jobs_are_fused_in_hydras_order_and_equal_their_solo_runs(capsys):
    run(*SWEEP, "seed=0,1", "-m", "lr=0.03,0.1", "weight_decay=1e-4,1e-2")
    printed = capsys.readouterr().out
    assert "8 jobs: 2 fit(s)" in printed
    assert "Best settings" in printed
    assert_equals_solo("sweep/6", "seed=1", "lr=0.1", "weight_decay=1e-4")
    config = yaml.safe_load(Path("sweep/6/.hydra/config.yaml").read_text())
    assert (config["seed"], config["lr"], config["weight_decay"]) == (1, 0.1, 1e-4)
    run("report", "sweep")
    assert [row["seed"] for row in results("sweep")] == ["0", "1"]


def test_a_worker_with_cores_to_spare_keeps_within_omp_num_threads(monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    allowed = torch.get_num_threads()  # Torch read the variable when it was imported.
    _start(allowed + 1, {}, None)
    assert torch.get_num_threads() == allowed


def test_a_grid_implies_a_sweep_and_yields_to_the_line():
    run(*SWEEP, "grid=quick", "lr=0.05")
    tried = [(r.settings["lr"], r.settings["weight_decay"]) for r in read_records(Path("sweep"))]
    assert tried == [(0.05, 1e-5), (0.05, 1e-4), (0.05, 1e-3)]


def test_a_diverging_job_fails_alone(capsys):
    assert "1 of 2 jobs failed" in error(*SWEEP, "-m", "lr=1e37,0.1")
    assert "stopped being finite" in capsys.readouterr().out
    assert not Path("sweep/0/model").exists()
    assert_equals_solo("sweep/1", "lr=0.1")


def test_a_killed_sweep_does_only_what_is_missing_and_gives_the_same_table(capsys):
    line = ["train", "-m", "method=ipsdef", *SMALL, "seed=range(8)", "lr=0.03,0.1"]
    process = subprocess.Popen(
        [*PROGRAM, *line, "hydra.sweep.dir=killed", "hydra.launcher.workers=1"]
    )
    while process.poll() is None and not Path("killed/0/records.json").exists():
        time.sleep(0.002)
    workers = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    process.wait()
    while any(w.is_running() and w.status() != psutil.STATUS_ZOMBIE for w in workers):
        time.sleep(0.01)
    assert 0 < len(read_records(Path("killed"))) < 16
    written = Path("killed/0/metrics.json").stat().st_mtime_ns

    tables = []
    for folder in ("killed", "whole"):
        run(*line, f"hydra.sweep.dir={folder}")
        tables.append(capsys.readouterr().out.split("\n\n")[1].split("Written")[0])
    assert tables[0] == tables[1] != ""
    assert Path("killed/0/metrics.json").stat().st_mtime_ns == written
    assert "other settings" in error(*line, "weight_decay=0.1", "hydra.sweep.dir=killed")
    Path("killed/3/job.json").write_text("{")
    assert "job.json is damaged" in error(*line, "hydra.sweep.dir=killed")


@pytest.mark.parametrize(
    ("launcher", "module"),
    [
        ("basic", "hydra"),
        ("joblib", "hydra_plugins.hydra_joblib_launcher"),
        pytest.param("fused_local", "hydra_plugins.hydra_submitit_launcher", marks=needs_posix),
    ],
)
def test_other_launchers_give_the_same_jobs(launcher, module):
    pytest.importorskip(module)
    run(*SWEEP, "-m", "lr=0.03,0.1", f"hydra/launcher={launcher}")
    assert_equals_solo("sweep/1", "lr=0.1")


def test_the_slurm_launcher_composes(capsys):
    pytest.importorskip("hydra_plugins.hydra_submitit_launcher")
    line = "hydra/launcher=fused_slurm hydra.launcher.via.partition=cpu -c hydra -p hydra.launcher"
    run("train", "-m", "grid=quick", *line.split())
    via = yaml.safe_load(capsys.readouterr().out)["via"]
    assert (via["_target_"].rpartition(".")[2], via["partition"]) == ("SlurmLauncher", "cpu")


def test_a_setting_of_the_swept_options_is_taken_and_one_that_a_job_lacks_is_refused():
    line = ["train", "-m", *SMALL, "trainer.max_epochs=1", "selection.floor=0.5"]
    run(*line, "method=ips,ipsdef", "hydra.sweep.dir=sweep")
    assert [r.settings["selection.floor"] for r in read_records(Path("sweep"))] == [0.5, 0.5]
    assert "++" not in Path("sweep/0/.hydra/overrides.yaml").read_text()
    assert "no setting 'selection.floor'" in error(*line, "method=ips,mf", "hydra.sweep.dir=other")
    assert not Path("other/0").exists()


class Listener(Callback):
    def on_job_start(self, config, **_):
        assert not Path(config.hydra.runtime.output_dir, "metrics.json").exists()
        Path(config.hydra.runtime.output_dir, "heard").write_text(f"{config.lr}")

    def on_job_end(self, config, job_return, **_):
        with Path(job_return.hydra_cfg.hydra.runtime.output_dir, "heard").open("a") as file:
            file.write(f" {job_return.cfg.lr} {job_return.return_value}")


@pytest.mark.parametrize("launcher", ["fused", "fused_local"])
def test_hydras_callbacks_hear_of_each_job(launcher, monkeypatch):
    monkeypatch.setitem(sys.modules, "listening", sys.modules[__name__])
    line = [f"hydra/launcher={launcher}", "+hydra.callbacks.mine._target_=listening.Listener"]
    run(*SWEEP, "-m", "lr=0.03,0.1", *line, "dataset.top_k=1${hydra:job.num}")
    heard = [path.read_text() for path in sorted(Path("sweep").rglob("heard"))]
    scores = [metrics(f"sweep/{number}") for number in (0, 1)]
    first, second = (each["val/log_loss"] for each in scores)
    assert heard == [f"0.03 0.03 {first}", f"0.1 0.1 {second}"]
    assert "test/ndcg@11" in scores[1]
