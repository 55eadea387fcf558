"""Stopping, checkpoints, and the limits of a fit."""

import errno
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from defcvr.config import presets
from defcvr.config.trainer import TrainerConfig
from defcvr.config.trial import Trial
from defcvr.data.logs import SyntheticLogSource
from defcvr.errors import DefcvrError
from defcvr.estimators import FitContext, fit, neural
from defcvr.methods import CVRDataModule, Method
from defcvr.methods.callbacks.stopping import TrialHistory
from defcvr.system import memory
from samples import Killed, displays, kill_after, predicted, ratings, trained

TRIALS = [Trial(lr=1e-12), Trial(lr=0.01), Trial(lr=1e37, weight_decay=1e30), Trial(lr=0.003)]
TRAINING = TrainerConfig(max_epochs=7, patience=1, checkpoint_seconds=0)


def crossed():
    return SyntheticLogSource(rows=3000, crosses=True, hash_bits=16).load(0)


@pytest.mark.parametrize(
    ("method", "load"), [("drjldef", ratings), ("asips", ratings), ("logreg_dfm", crossed)]
)
def test_a_resumed_fit_equals_the_unbroken_one(method, load, tmp_path, monkeypatch):
    recipe, data = presets.load(method), load()
    if load is crossed:
        crosses = Method.for_data(recipe, data, TRIALS).backbone.crosses
        crosses.expect_batches_of(CVRDataModule(data).batch_rows)
        assert crosses.sparse
    unbroken = fit(recipe, data, TRIALS, FitContext(TRAINING))
    with monkeypatch.context() as patch:
        kill_after(3, patch)
        with pytest.raises(Killed):
            fit(recipe, data, TRIALS, FitContext(TRAINING, checkpoints=tmp_path))
    kill_after(2, monkeypatch)  # Which a fit that started again would meet.
    resumed = fit(recipe, data, TRIALS, FitContext(TRAINING, checkpoints=tmp_path))
    assert [one.failed for one in resumed] == [False, False, True, False]
    for one, other in zip(unbroken, resumed, strict=True):
        assert one.curves == other.curves
        if not one.failed:
            np.testing.assert_array_equal(predicted(one, data), predicted(other, data))


@pytest.mark.parametrize("damage", [lambda b: b[: len(b) // 2], lambda b: b"", lambda b: b"text"])
def test_a_damaged_checkpoint_is_ignored(damage, tmp_path):
    recipe, data = presets.load("mf"), ratings()
    first = fit(recipe, data, TRIALS[1:2], FitContext(TRAINING, checkpoints=tmp_path))
    [path] = tmp_path.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert (
        fit(recipe, data, TRIALS[1:2], FitContext(TRAINING, checkpoints=tmp_path))[0].curves
        == first[0].curves
    )


def test_a_disk_that_fills_during_a_checkpoint_is_an_os_error_and_leaves_nothing(
    tmp_path, monkeypatch
):
    opened = Path.open

    def open_on_full_disk(path, *arguments, **settings):
        file = opened(path, *arguments, **settings)
        write = file.write

        def write_a_little(content):
            if file.tell() + len(content) > 4000:
                raise OSError(errno.ENOSPC, "No space left on device")
            return write(content)

        file.write = write_a_little
        return file

    recipe, data = presets.load("mf"), ratings()
    monkeypatch.setattr(Path, "open", open_on_full_disk)
    with pytest.raises(OSError, match="No space"):
        fit(recipe, data, TRIALS[1:2], FitContext(TRAINING, checkpoints=tmp_path))
    assert not [*tmp_path.iterdir()]


def test_trials_that_do_not_fit_in_one_stack_are_split_without_changing_them(monkeypatch):
    data, trials = displays(), TRIALS[1::2]
    together = trained("ffm", data, trials)
    monkeypatch.setattr(neural, "_STACK_BYTES", 1)
    for one, other in zip(together, trained("ffm", data, trials), strict=True):
        np.testing.assert_allclose(predicted(one, data), predicted(other, data), atol=1e-5)


def test_a_model_beyond_memory_is_refused_with_the_figure(monkeypatch):
    monkeypatch.setattr(memory, "available_memory", lambda: 8e9)
    with pytest.raises(DefcvrError, match=r"needs about [\d,.]+ GB of memory, and 8.0 GB is free"):
        trained("mf", ratings(), overrides={"backbone.dim": 10**9})


def judged(config, losses, scores):
    trial = TrialHistory()
    for epoch, (loss, score) in enumerate(zip(losses, scores, strict=True)):
        trial.record({"epoch": epoch, "train/loss": loss, "val/log_loss": score}, config, 1, True)
        if trial.done:
            break
    return len(trial.curves), trial.best_epoch


def test_validation_stopping_keeps_the_best_epoch():
    scores = [5, 4, 4.5, 3, 3.5, 3.4, 1]
    assert judged(TrainerConfig(patience=2), [1] * 7, scores) == (6, 3)


def test_each_trials_rate_is_halved_after_its_own_epochs_without_progress():
    for result in trained("mf", ratings(), TRIALS[:2], max_epochs=40, patience=3, tolerance=0):
        scores, rates = ([row[key] for row in result.curves] for key in ("val/log_loss", "lr"))
        stale = [score >= min(scores[:at], default=np.inf) for at, score in enumerate(scores[:-1])]
        assert any(stale)
        np.testing.assert_allclose(rates[1:], result.trial.lr * 0.5 ** np.cumsum(stale), rtol=1e-6)


def test_the_papers_rule_counts_epochs_that_barely_cut_the_training_loss():
    losses = [9, 8, 8, 7, 7, 7.5, 7.5, 6, 6, 5]
    assert judged(TrainerConfig(stopping="paper"), losses, range(1, 11)) == (9, 8)


def test_counting_adds_smoothed_log_odds():
    data = ratings()
    codes, label = data.train.codes(), data.train.converted
    mean, pair = label.mean(), data.test.codes[0]
    rates = [
        (label[codes[:, f] == pair[f]].sum() + 5 * mean) / ((codes[:, f] == pair[f]).sum() + 5)
        for f in (0, 1)
    ]
    odds = np.prod([rate / (1 - rate) for rate in rates]) * (1 - mean) / mean
    assert predicted(trained("counting", data)[0], data)[0] == pytest.approx(odds / (1 + odds))


@pytest.mark.parametrize(("method", "load"), [("drjldef", ratings), ("logreg_dfm", crossed)])
def test_whole_epochs_give_what_lightnings_own_steps_give(method, load, monkeypatch):
    steps = []
    monkeypatch.setattr(Method, "on_after_backward", lambda _: steps.append(1))
    recipe, data = presets.load(method), load()
    whole = fit(recipe, data, TRIALS, FitContext(TRAINING))
    assert not steps
    stepwise = fit(recipe, data, TRIALS, FitContext(replace(TRAINING, lightning={"min_epochs": 1})))
    assert steps
    for one, other in zip(whole, stepwise, strict=True):
        assert one.curves == other.curves
        if not one.failed:
            np.testing.assert_array_equal(predicted(one, data), predicted(other, data))
