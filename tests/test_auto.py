from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from defcvr import CVRModel
from defcvr.config import presets
from defcvr.config.trial import Trial
from defcvr.data.encoder import FIRST
from defcvr.data.logs import LogSource, SyntheticLogSource
from defcvr.data.ratings import Injection, SyntheticSource
from defcvr.estimators import fit
from defcvr.estimators.additive.pilot import Pilot
from defcvr.estimators.auto.correction import choose_correction
from defcvr.estimators.likelihood import Rows
from defcvr.metrics.scores import log_losses, truth_scores
from defcvr.serving import storage
from defcvr.serving.trees import Trees


def trained(data, method="auto", trial=None, **overrides):
    [result] = fit(presets.load(method, overrides), data, [trial or Trial()])
    return result


def truth(data, result):
    return truth_scores(result.model.cvr(data.test.codes), data.test.true_cvr)


def says(result, start):
    return any(note.startswith(start) for note in result.notes)


def pilot(data):
    return Pilot(Rows.held_out(data.train, data), data.encoder, is_log=True).with_pairs().prior()


def loss(data, result):
    return log_losses(result.model.cvr(data.test.codes), data.test.label).mean()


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
    prior = pilot(data)
    assert prior.spreads[:2] == pytest.approx([0.8 * EFFECTS[0].std(), 0.2], rel=0.2)
    assert prior.spreads[2] < 0.06
    assert prior.pairs == ()


def test_the_pilot_finds_the_pair_that_interacts():
    table = np.random.default_rng(2).normal(size=(200, 8))
    data = log_of(lambda day, a, b, c: -1.5 + 0.6 * table[b, c])
    assert pilot(data).pairs == ((1, 2),)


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


def test_the_luck_of_one_value_on_one_day_is_not_taken_for_an_effect():
    random = np.random.default_rng(3)
    clumps = pd.DataFrame({"click_time": random.integers(80, size=900) + 0.5})
    clumps["a"], clumps["b"] = random.integers(200, size=(2, 900))
    clumps["converts"] = random.random(900) < expit(-1 + EFFECTS[0, clumps.b])
    frame = clumps.loc[clumps.index.repeat(40)].reset_index(drop=True)
    frame["conversion_time"] = (frame.click_time + 1).where(frame.pop("converts"))
    source = LogSource(categorical=["a"], time_unit="d", window="3d", as_of="65")
    data = source.with_frames(frame).load(0)
    # `a` tells nothing of later clumps, though each of its values has 150 rows that agree.
    assert pilot(data).spreads[0] < 0.4
    constant = log_losses(data.train.converted.mean(), data.test.label).mean()
    assert loss(data, trained(data)) < constant + 0.015
    assert loss(data, trained(data, "logreg_dfm")) > constant + 0.05


def test_effects_that_change_are_learned_from_recent_clicks_or_scaled_down():
    def logit(day, a, b, c):
        return -1.5 + 0.9 * EFFECTS[(day // 18).astype(int), a] + 0.7 * EFFECTS[0, 199 - b]

    data = log_of(logit)
    result = trained(data)
    assert says(result, "Recency") or says(result, "Effects weaken")
    assert loss(data, result) < loss(data, trained(data, "logreg_dfm")) - 0.003


def test_trees_join_where_three_fields_interact_and_survive_storage(tmp_path):
    data = log_of(lambda day, a, b, c: -2.5 + 2.5 * ((a < 3) & (b < 3) & (c < 4)), sizes=(6, 6, 8))
    result = trained(data)
    assert any(isinstance(member, Trees) for member in result.model.members)
    assert loss(data, result) < loss(data, trained(data, backbone="logreg")) - 0.0005
    storage.save(result.model, tmp_path / "model")
    stored = storage.load(tmp_path / "model")
    assert stored.cvr(data.test.codes) == pytest.approx(result.model.cvr(data.test.codes))


def test_trees_stay_out_where_many_ids_add_up():
    data = log_of(lambda day, a, b, c: -2.5 + 0.8 * EFFECTS[0, a] + 0.8 * EFFECTS[1, b])
    assert loss(data, trained(data)) < loss(data, trained(data, backbone="logreg")) + 0.0003


def clicks_of(logit_of, rows=60_000):
    """70 days of clicks with a campaign and a price; the true logit is `logit_of(frame)`."""
    random = np.random.default_rng(0)
    start = pd.Timestamp("2025-01-06") + pd.to_timedelta(random.uniform(0, 70, rows), "D")
    frame = pd.DataFrame({"click_time": start.round("s"), "price": random.normal(size=rows)})
    frame["campaign"] = random.integers(5, size=rows)
    delay = pd.to_timedelta(random.uniform(0, 2, rows), "D").round("s")
    converts = random.random(rows) < expit(logit_of(frame))
    return frame.assign(conversion_time=(frame.click_time + delay).where(converts))


def model_of(frame, **more):
    settings = {"categorical": ["campaign"], "numeric": ["price"], "as_of": "2025-03-17"}
    return CVRModel(window="3d", **settings, **more).fit(frame)


def test_the_hour_and_weekday_are_used_and_a_click_without_a_time_gets_their_mean():
    def logit(frame):
        time = frame.click_time.dt
        return -2 + 0.8 * (time.hour >= 18) - 0.6 * (time.day_of_week > 4)

    frame = clicks_of(logit)
    model, true = model_of(frame), expit(logit(frame))
    assert np.abs(model.predict(frame) - true).mean() < 0.015
    timeless = model.predict(frame[["campaign", "price"]])
    assert timeless.std() < 0.01
    assert timeless.mean() == pytest.approx(true.mean(), rel=0.04)


def test_a_trend_is_not_taken_for_a_weekly_cycle():
    frame = clicks_of(lambda frame: -4 + 0.06 * frame.click_time.dt.day_of_year, rows=150_000)
    assert not model_of(frame).model_.reads_click_time


def test_recent_clicks_without_weight_do_not_judge():
    frame = clicks_of(lambda frame: -2 + 0 * frame.price, rows=15_000)
    frame["clicks"] = 1.0 * (frame.click_time < "2025-02-15")
    predicted = model_of(frame, weight="clicks").predict(frame)
    assert predicted.mean() == pytest.approx(expit(-2), rel=0.1)


def test_the_top_of_a_smooth_effect_is_not_flattened_and_no_cycle_is_invented():
    frame = clicks_of(lambda frame: -2 + 1.1 * frame.price)
    model, top = model_of(frame), frame[frame.price > frame.price.quantile(0.99)]
    assert model.predict(top).mean() == pytest.approx(expit(-2 + 1.1 * top.price).mean(), abs=0.04)
    assert not model.model_.reads_click_time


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
    assert not says(result, "Recency")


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


def test_a_field_that_slows_conversions_is_not_taken_for_a_changing_one():
    data = SyntheticLogSource(rows=100_000, mean_delay=9, delay_dependence=1.0, world=12).load(0)
    result = trained(data)
    assert not says(result, "Recency")
    assert not says(result, "Effects weaken")


def test_ids_are_tempered_as_far_as_their_effects_pass():
    def slope(lasting):
        def logit(day, a, b, c):
            return -1.5 + np.where((day < 50) | lasting, effects[a], 0) + 0.3 * (c - 3.5)

        data = log_of(logit, rows=40_000, sizes=(400, 2, 8))
        model, codes = trained(data).model, data.test.codes
        values = np.array(data.encoder.inputs[0].values, int)[codes[:, 0] - FIRST]
        own = np.polyfit(effects[values], model.logit(codes), 1)[0]
        other = np.array(data.encoder.inputs[2].values, int)[codes[:, 2] - FIRST]
        return own, np.polyfit(0.3 * other, model.logit(codes), 1)[0]

    effects = EFFECTS[:2].ravel()
    assert slope(True)[0] > 0.75
    ids, others = slope(False)
    assert ids < 0.4
    assert others > 0.75
