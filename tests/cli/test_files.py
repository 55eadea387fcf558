"""Commands keep the user's files, and an earlier run's."""

import os
import shutil
from pathlib import Path
from unittest.mock import MagicMock

import pytest
import yaml

from cli.commands import SMALL, error, metrics, results, run
from defcvr.errors import DefcvrError
from defcvr.estimators import neural
from defcvr.experiments import running, workers
from defcvr.reports import tracking
from defcvr.system.files import write_texts
from defcvr.system.folders import OutputFolder
from user_samples import arguments, exported

SHORT = ["method=logreg", "trainer.max_epochs=1"]
LOG = ["dataset=synthetic_log", "dataset.rows=2000"]
TRAIN = ["train", *SHORT, *SMALL]
SWEEP = [*TRAIN, "-m", "lr=0.1,0.2"]
STUDY = ["compare", "study.methods=[mf]", "study.seeds=1", "study.references=false", "grid=none"]
STUDY += ["trainer.max_epochs=1", *SMALL]
HERE = "hydra.run.dir=."


def contents(folder="."):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("line", "name"),
    [
        (TRAIN, "metrics.json"),
        (TRAIN, "predictions.parquet"),
        (TRAIN, "model/model.json"),
        (TRAIN, ".hydra/config.yaml"),
        (SWEEP, "multirun.yaml"),
        (SWEEP, "1/metrics.csv"),
        (STUDY, "study.json"),
        (STUDY, "results.csv"),
        (STUDY, "stacks/mf-0/job.json"),
        (["audit", *LOG], "by_day.csv"),
        (["backtest", *LOG], "segments.csv"),
        (["forecast", *LOG], "report.html"),
    ],
)
def test_a_users_file_is_refused_before_training(line, name, monkeypatch):
    monkeypatch.setattr(neural, "_fit_stacks", None)
    monkeypatch.setattr(workers, "ProcessPoolExecutor", None)
    write_texts(Path(), {name: "mine"})
    assert f"{name} would be replaced" in error(*line, HERE)
    assert Path(name).read_text() == "mine"


def test_a_run_among_its_input_and_the_users_files():
    exported().to_parquet("predictions.parquet")
    mine = [".checkpoints/a.ckpt", ".checkpoints/0123456789abcdef/a", ".hydra/notes", "model/notes"]
    write_texts(Path(), dict.fromkeys(mine, "mine"))
    line, before = ["train", *SHORT, *arguments("predictions.parquet"), HERE], contents()
    for _ in range(2):
        run(*line, "trainer.max_epochs=2", "trainer.checkpoint_seconds=0")
    assert "is an input" in error(*line, "dataset.as_of=2024-02-01")  # This has test rows.
    assert before.items() <= contents().items()
    assert len(os.listdir(".checkpoints")) == 2


def test_whatever_fails_or_is_refused_leaves_the_earlier_run_whole(monkeypatch):
    def fail(*_):
        raise DefcvrError("It failed.")

    run(*TRAIN, HERE)
    before = contents()
    assert "finite" in error(*TRAIN, "lr=1e37", HERE)
    assert "nowhere" in error("train", "dataset=log", "dataset.path=nowhere", HERE)
    for line in (["audit", *LOG], ["backtest", *LOG], SWEEP, STUDY):
        assert "results of `defcvr train`" in error(*line, HERE)
    with OutputFolder(".", "train"):
        assert "Another run" in error(*TRAIN, HERE)
    with monkeypatch.context() as patch:
        patch.setattr(running, "_write_predictions", fail)  # The model has been saved by then.
        assert "It failed" in error(*TRAIN, "seed=1", HERE)
    monkeypatch.setattr(tracking, "check", lambda _: None)
    monkeypatch.setattr(tracking, "start_job", MagicMock())
    monkeypatch.setattr(tracking, "finish_job", fail)
    assert "It failed" in error(*TRAIN, "seed=1", "logger=wandb", HERE)
    assert contents() == before

    error(*TRAIN, "logger=wandb", "hydra.run.dir=new")  # A first run keeps its model.
    assert Path("new/model").exists()
    assert not Path("new/records.json").exists()


def test_a_rerun_leaves_nothing_of_the_earlier_one():
    run(*TRAIN, HERE)
    exported().to_csv("clicks.csv", index=False)
    run("train", *SHORT, *arguments("clicks.csv"), HERE)
    assert not Path("predictions.parquet").exists()
    assert yaml.safe_load(Path(".hydra/config.yaml").read_text())["dataset"]["name"] == "log"
    assert "dataset=log" in yaml.safe_load(Path(".hydra/overrides.yaml").read_text())


@pytest.mark.parametrize(("name", "found"), [("null", []), ("configs", ["configs"])])
def test_hydras_folder_may_have_another_name(name, found):
    for _ in range(2):
        run(*TRAIN, f"hydra.output_subdir={name}", HERE)
    assert [path.parent.name for path in Path().rglob("hydra.yaml")] == found


@pytest.mark.parametrize(("line", "link"), [(SWEEP, "1"), (STUDY, "stacks")])
def test_a_sweep_or_study_through_links_outlasts_a_refused_one_and_its_manifests(line, link):
    Path("out").mkdir()
    Path("scratch").mkdir()
    Path("out", link).symlink_to("../scratch")
    run(*line, "hydra.run.dir=out")
    run("report", "out")
    before = contents()
    assert "other settings" in error(*line, "trainer.patience=1", "hydra.run.dir=out")
    assert "are kept" in error(*TRAIN, "hydra.run.dir=out")
    assert contents() == before

    table = results("out")
    for state in [*Path().rglob(".defcvr")]:
        shutil.rmtree(state)
    run(*line, "hydra.run.dir=out")
    run("report", "out")
    assert results("out") == table


def test_without_a_manifest_a_run_is_told_by_its_content():
    run(*TRAIN, HERE)
    shutil.rmtree(".defcvr")
    first, curves = metrics("."), Path("metrics.csv").read_text()
    assert "metrics.json would be replaced" in error("audit", *LOG, HERE)
    Path("metrics.csv").write_text("mine")
    assert "metrics.csv would be replaced" in error(*TRAIN, HERE)
    Path("metrics.csv").write_text(curves)
    run(*TRAIN, "seed=1", HERE)
    assert metrics(".")["test/auc"] != first["test/auc"]


def test_a_run_and_its_scores_are_saved_through_links():
    exported().to_csv("clicks.csv", index=False)
    links = {"run": "runs/1", "out.csv": "scores/1", "in.csv": "clicks.csv"}
    for link, target in (links | {"model.csv": "run/model/model.json"}).items():
        Path(link).symlink_to(target)
    run("train", *SHORT, *arguments("clicks.csv"), "hydra.run.dir=run")
    line = "predict", "model=runs/1/model", "input=clicks.csv"
    for _ in range(2):
        run(*line, "output=out.csv")
    assert Path("scores/1").read_text().partition("\n")[0].endswith(",cvr")
    assert "is an input" in error(*line, "output=in.csv")
    assert "holds a model" in error(*line, "output=model.csv")
    assert all(Path(link).is_symlink() for link in links)
