import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from defcvr.config import presets
from defcvr.config.trial import Trial
from defcvr.data.logs import LogSource, SyntheticLogSource
from defcvr.data.ratings import Injection, SyntheticSource
from defcvr.estimators import fit
from defcvr.estimators.additive.backfitting import find_prior
from defcvr.estimators.auto.correction import choose_correction
from defcvr.metrics.scores import log_losses, truth_scores
from defcvr.serving import storage


def trained(data, method="auto", trial=None, **overrides):
    [result] = fit(presets.load(method, overrides), data, [trial or Trial()])
    return result


def truth(data, result):
    return truth_scores(result.model.cvr(data.test.codes), data.test.true_cvr)


def says(result, start):
    return any(note.startswith(start) for note in result.notes)


def log_of(logit_of, rows=60_000, sizes=(200, 200, 8)):
    """80 days of clicks with fields a, b, c and a true logit `logit_of(day, a, b, c)`."""
    random = np.random.default_rng(0)
    day = np.sort(random.uniform(0, 80, rows))
    codes = [random.integers(size, size=rows) for size in sizes]
    converts = random.random(rows) < expit(logit_of(day, *codes))
    seen = np.where(converts, day + random.uniform(0, 2, rows), np.nan)
    frame = pd.DataFrame(dict(zip("abc", codes, strict=True)))
    frame["click_time"], frame["conversion_time"] = day, seen
    source = LogSource(categorical=list("abc"), time_unit="d", window="3d", as_of="65")
    return source.with_frames(frame).load(0)


EFFECTS = np.random.default_rng(1).normal(size=(5, 200))


def test_the_pilot_finds_each_fields_spread_and_invents_nothing():
    data = log_of(lambda day, a, b, c: -1.5 + 0.8 * EFFECTS[0, a] + 0.2 * EFFECTS[1, b])
    prior = find_prior(data.train, data.encoder, data.curve, is_log=True)
    assert prior.spreads[:2] == pytest.approx([0.8 * EFFECTS[0].std(), 0.2], rel=0.2)
    assert prior.spreads[2] < 0.06
    assert prior.pairs == ()


def test_the_pilot_finds_the_pair_that_interacts():
    table = np.random.default_rng(2).normal(size=(200, 8))
    data = log_of(lambda day, a, b, c: -1.5 + 0.6 * table[b, c])
    assert find_prior(data.train, data.encoder, data.curve, is_log=True).pairs == ((1, 2),)


def test_predictions_follow_a_drift_and_survive_storage(tmp_path):
    data = log_of(lambda day, a, b, c: -2 + np.minimum(day, 50) / 50 + 0.5 * EFFECTS[0, a])
    result, level = trained(data), data.test.label.mean()
    assert says(result, "Drift")
    assert result.model.cvr(data.test.codes).mean() == pytest.approx(level, rel=0.05)
    assert trained(data, "logreg_dfm").model.cvr(data.test.codes).mean() < 0.85 * level
    # Clicks already made keep the rate of their own day.
    storage.save(result.model, tmp_path / "model")
    old = data.train.take(np.flatnonzero(data.train.elapsed > 50))
    then = storage.load(tmp_path / "model").cvr(old.wide_codes(), old.elapsed)
    assert then.mean() == pytest.approx(old.converted.mean(), rel=0.08)


def test_effects_that_do_not_last_are_scaled_down_and_the_others_are_not():
    def logit(day, a, b, c):
        return -1.5 + 0.9 * EFFECTS[(day // 18).astype(int), a] + 0.7 * EFFECTS[0, 199 - b]

    data = log_of(logit)
    result = trained(data)
    [note] = [note for note in result.notes if note.startswith("Fading")]
    kept = {name: int(share) for name, share in re.findall(r"(\w) to (\d+)%", note)}
    assert kept["a"] < 45  # The cohort model takes part of the largest values' changes.
    assert kept.get("b", 100) > 75  # Not knowing `a` flattens the other log odds a little.
    ours, plain = (
        log_losses(one.model.cvr(data.test.codes), data.test.label).mean()
        for one in (result, trained(data, "logreg_dfm"))
    )
    assert ours < plain - 0.003


def test_two_peaked_delays_mislead_the_exponential_model_and_not_auto():
    data = SyntheticLogSource(rows=150_000, delay_shape="two_peaks", mean_delay=12).load(0)
    assert truth(data, trained(data))["true_ratio"] == pytest.approx(1, abs=0.03)
    assert abs(truth(data, trained(data, "logreg_dfm"))["true_ratio"] - 1) > 0.05


def test_with_nothing_to_correct_auto_is_no_worse_than_the_naive_model():
    data = SyntheticLogSource(rows=40_000, delay_shape="none").load(0)
    result = trained(data)
    assert truth(data, result)["true_rmse"] <= truth(data, trained(data, "logreg"))["true_rmse"]
    assert says(result, "Selection: not corrected")
    assert not says(result, "Drift")
    assert not says(result, "Fading")


def test_an_offset_undoes_selection_by_outcome_without_reading_the_true_propensities():
    source = SyntheticSource(
        users=600,
        items=100,
        rows=12_000,
        validation_share=0.5,
        outcome_selection=1.2,
        delay=Injection(mislabel_ratio=0.3),
    )
    data = source.load(0)
    result = trained(data)
    assert truth(data, result)["true_ratio"] == pytest.approx(1, abs=0.04)
    blind = replace(data, train=replace(data.train, propensity=None), eventual=None)
    assert (trained(blind).model.cvr(data.test.codes) == result.model.cvr(data.test.codes)).all()


def test_weights_are_used_only_if_enough_rows_stay_effective():
    data = SyntheticLogSource(rows=20_000, selection=1.0).load(0)
    none = presets.load("auto").selection
    assert choose_correction(data, none).floor == 0.01
    lopsided = np.where(np.arange(len(data.train)) % 200, 0.9, 1e-5).astype(np.float32)
    refused = choose_correction(replace(data, train=replace(data.train, propensity=lopsided)), none)
    assert refused.selection == none
    assert "overlap" in refused.note


def test_settings_that_the_user_gives_are_kept():
    data = SyntheticLogSource(rows=10_000).load(0)
    free, flattened = trained(data), trained(data, trial=Trial(weight_decay=10, factor_penalty=1))
    spread = [one.model.cvr(data.test.codes).std() for one in (free, flattened)]
    assert spread[1] < spread[0] / 2


def test_a_field_that_slows_conversions_is_not_taken_for_a_fading_one():
    data = SyntheticLogSource(rows=100_000, mean_delay=9, delay_dependence=1.0, world=12).load(0)
    assert not says(trained(data), "Fading")
