"""Sweeps and studies logged offline, and read back from W&B's files."""

from pathlib import Path

import pytest

from cli.commands import SMALL, metrics, run
from defcvr.methods.callbacks.stopping import TrialStopping
from reports.test_tracking import read_run, values, wandb  # noqa: F401 - isolates the library

OFFLINE = ["logger=wandb", "logger.mode=offline", "logger.project=my shop", *SMALL]


def test_each_job_of_a_sweep_is_a_run_in_the_sweeps_group():
    run("train", "-m", "method=mf", "lr=0.03,0.1", *OFFLINE, "hydra.sweep.dir=sweep")
    for folder, lr in (("sweep/0", 0.03), ("sweep/1", 0.1)):
        found, scores = read_run(Path(folder)), metrics(folder)
        started = found["run"][0]
        assert (started.project, started.run_group) == ("my shop", "sweep")
        config = values(started.config.update)
        assert (config["method"], config["lr"], config["backbone/dim"]) == ("mf", lr, 4)
        assert len(found["history"]) == scores["train/epochs"]
        summary = values(item for record in found["summary"] for item in record.update)
        assert summary["test/auc"] == pytest.approx(scores["test/auc"])


@pytest.mark.parametrize("agent", [{}, {"WANDB_SWEEP_ID": "search"}])
def test_a_given_id_names_a_single_run_and_none_of_a_sweep(agent, wandb, monkeypatch):  # noqa: F811
    line = ["train", "method=mf", "trainer.max_epochs=1", *OFFLINE]
    with monkeypatch.context() as patch:
        for name, value in ({"WANDB_RUN_ID": "given"} | agent).items():
            patch.setenv(name, value)
        wandb.teardown()  # It reads the environment once.
        run(*line, "hydra.run.dir=one")
        run(*line, "-m", "lr=0.03,0.1", "hydra.launcher.workers=1", "hydra.sweep.dir=sweep")
        wandb.teardown()
    ids = [read_run(Path(folder))["run"][0].run_id for folder in ("one", "sweep/0", "sweep/1")]
    assert (ids[0], len({*ids})) == ("given", 3)


def test_a_study_logs_its_table_and_figures():
    run("compare", "study.methods=[mf]", "study.seeds=1", *OFFLINE, "hydra.run.dir=study")
    found = read_run(Path("study"))
    assert found["run"][0].job_type == "study"
    logged = values(found["history"][0].item)
    assert any(key.startswith("study/table") for key in logged)
    assert "image-file" in str(logged)


@pytest.mark.parametrize("line", [["lr=0.1"], ["lr=0.1", "method=auto"]])
def test_curves_reach_a_run_while_it_trains(line, wandb, monkeypatch):  # noqa: F811
    wandb.setup()  # Its service must be older than the command, or Ctrl-C would end it too.

    def interrupt(callback, trainer, method):
        if trainer.current_epoch == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(TrialStopping, "on_train_epoch_end", interrupt)
    with pytest.raises(SystemExit):
        run("train", "method=mf", *line, *OFFLINE, "hydra.run.dir=run")
    found = read_run(Path("run"))
    history = [values(row.item) for row in found["history"]]
    assert [row["epoch"] for row in history] == [0, 1, 2]
    assert {"train/loss", "val/log_loss", "lr"} <= history[0].keys()
    assert found["exit"][0].exit_code == 1
