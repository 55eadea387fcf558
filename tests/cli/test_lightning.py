"""Trainer arguments, callbacks, schedulers and TensorBoard from the command line."""

import csv
from pathlib import Path

import numpy as np
import pytest

from cli.commands import SMALL, cvr, error, metrics, run
from defcvr.methods import Method

TRAIN = ["train", "method=ipsdef", *SMALL, "hydra.run.dir=run"]
UNSTOPPED = ["trainer.stopping=none", "trainer.max_epochs=4"]


def rows(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def test_trainer_arguments_reach_the_trainer():
    run(*TRAIN, *UNSTOPPED, "+trainer.check_val_every_n_epoch=2", "+trainer.precision=64-true")
    assert [row["epoch"] for row in rows("run/metrics.csv")] == ["1", "3"]
    assert '"trainer.precision": "64-true"' in Path("run/records.json").read_text()
    run(*TRAIN, "+trainer.max_steps=2")
    assert metrics("run")["train/epochs"] == 1


def test_stock_callbacks_act_and_write_into_the_runs_folder():
    callbacks = "callbacks=[early_stopping,model_checkpoint,lr_monitor]"
    stop = "callbacks.early_stopping.min_delta=1", "callbacks.early_stopping.patience=2"
    run(*TRAIN, *UNSTOPPED, callbacks, *stop, "lr=0.02")
    assert metrics("run")["train/epochs"] == 3
    assert [path.name for path in Path().iterdir()] == ["run"]
    [checkpoint] = Path("run").rglob("*.ckpt")
    assert Method.load_from_checkpoint(checkpoint).recipe.name == "ipsdef"
    logged = rows("run/lightning_logs/version_0/metrics.csv")
    assert float(logged[0]["lr-StackedAdam"]) == pytest.approx(0.02)


def test_callbacks_reach_every_fit_of_auto():
    run(*TRAIN, "method=auto", "callbacks=lr_monitor", "trainer.max_epochs=2")
    assert "lr-StackedAdam" in Path("run/lightning_logs/version_0/metrics.csv").read_text()


def test_a_scheduler_sets_the_rate():
    run(*TRAIN, *UNSTOPPED, "scheduler=exponential", "scheduler.gamma=0.5", "lr=0.08")
    weights = cvr("run")
    rates = [float(row["lr"]) for row in rows("run/metrics.csv")]
    np.testing.assert_allclose(rates, [0.08, 0.04, 0.02, 0.01], rtol=1e-6)
    run(*TRAIN, *UNSTOPPED, "lr=0.08")
    assert np.abs(cvr("run") - weights).max() > 0.01


@pytest.mark.parametrize(
    "extra", [["+trainer.gradient_clip_val=0.01"], ["callbacks=early_stopping"]]
)
def test_a_swept_job_equals_its_solo_run_whatever_would_mix_a_stack(extra):
    run(*TRAIN, *extra, "lr=0.01")
    run(*TRAIN, *extra, "-m", "lr=0.3,0.01", "hydra.sweep.dir=sweep")
    np.testing.assert_allclose(cvr("sweep/1"), cvr("run"), atol=1e-6)


@pytest.mark.parametrize("settings", [["method=ipsdef"], ["method=auto"]])
def test_tensorboard_gets_each_jobs_own_curves(settings):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    run("train", "-m", *settings, *SMALL, "lr=0.1,0.01", "logger=tensorboard", "hydra.sweep.dir=s")
    for job in ("s/0", "s/1"):
        found = events.EventAccumulator(f"{job}/tensorboard/version_0").Reload()
        scores = [float(row["val/log_loss"]) for row in rows(f"{job}/metrics.csv")]
        logged = [each.value for each in found.Scalars("val/log_loss")]
        assert (len(logged), logged[-1]) == (len(scores), pytest.approx(scores[-1], rel=1e-5))
        assert found.Scalars("test/auc")[0].value == pytest.approx(metrics(job)["test/auc"])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("+trainer.precison=32", "Did you mean 'precision'"),
        ("+trainer.precision=7", "Lightning refuses these settings"),
        ("+trainer.logger=true", "Use the group logger="),
        ("+trainer.limit_val_batches=0", "before any validation"),
        ("callbacks=early_stopping +callbacks.early_stopping.patiense=1", "mean 'patience'"),
        ("callbacks=early_stopping callbacks.early_stopping.monitor=val/x", "val/x"),
        ("+trainer.strategy=ddp_spawn", "use trainer=ddp"),
        ("+callbacks.ema._target_=pytorch_lightning.callbacks.WeightAveraging", "would not store"),
        ("scheduler=cosine method=auto", "anneals its own"),
    ],
)
def test_a_mistake_is_named(settings, message):
    assert message in error(*TRAIN, *settings.split())
