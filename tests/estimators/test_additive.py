"""The Newton fits of `auto`, on synthetic logs whose truth is known."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from defcvr.config import presets
from defcvr.config.trial import Trial
from defcvr.data.encoder import FIRST
from defcvr.data.logs import LogSource, SyntheticLogSource
from defcvr.estimators import fit
from defcvr.estimators.additive import embeddings
from defcvr.estimators.additive import pilot as piloting
from defcvr.estimators.additive.paces import fit_paces
from defcvr.estimators.additive.pilot import Pilot
from defcvr.estimators.likelihood import Likelihood, Rows
from defcvr.system import threads

EFFECTS = np.random.default_rng(1).normal(size=(4, 500))


def log_of(logit_of, mean_delay_of=lambda a, b: 1.0, rows=40_000, sizes=(40, 40), tick=0):
    """30 days of clicks with the fields a and b, exponential delays, and a window of 20 days."""
    random = np.random.default_rng(0)
    day = random.uniform(0, 30, rows)
    a, b = (random.integers(size, size=rows) for size in sizes)
    converts = random.random(rows) < expit(logit_of(day, a, b))
    seen = np.where(converts, day + random.exponential(mean_delay_of(a, b), rows), np.nan)
    times = {"click_time": day, "conversion_time": seen}
    frame = pd.DataFrame({"a": a, "b": b} | {k: v // tick if tick else v for k, v in times.items()})
    source = LogSource(categorical=["a", "b"], time_unit="d", window="20d", as_of="30")
    return source.with_frames(frame).load(0)


def values_of(data, codes):
    fields = data.encoder.inputs
    return [np.array(f.values, int)[codes[:, at] - FIRST] for at, f in enumerate(fields)]


def pilot_of(data):
    return Pilot(Rows.held_out(data.train, data), data.encoder, is_log=True)


@pytest.mark.parametrize("tick", [0, 1])
def test_paces_find_each_values_delay_though_the_rate_falls(tick):
    def mean_delay(a, b):
        return 6 * np.exp(0.7 * EFFECTS[0, a])

    data = log_of(lambda day, a, b: np.where((a < 20) & (day > 22), -2, 0), mean_delay, tick=tick)
    codes = data.train.codes(slice(2000))
    mean = mean_delay(*values_of(data, codes))
    # Whole days count a delay from the click's midnight, so a click has half a day less.
    true = np.expm1(-(4 - tick / 2) / mean) / np.expm1(-(20 + tick / 2) / mean)
    found = fit_paces(data.train, data.encoder, data.curve).arrived(codes, np.full(2000, 4.0))
    assert np.abs(found - true).mean() < 0.025 < true.std() / 4


def test_paces_invent_nothing_where_all_convert_alike_or_at_once():
    for mean, most in ((5.0, 0.01), (0.0, 1e-3)):
        data = log_of(lambda day, a, b: EFFECTS[0, a], lambda a, b, mean=mean: mean)
        paces = fit_paces(data.train, data.encoder, data.curve)
        found = paces.arrived(data.train.codes(), np.full(len(data.train), 3.0))
        assert np.abs(found - data.curve.arrived(3.0)).mean() < most


def test_embeddings_find_an_interaction_of_low_rank_and_none_in_a_sum():
    def interaction(a, b):
        return 0.5 * (EFFECTS[0, a] * EFFECTS[1, b] + EFFECTS[2, a] * EFFECTS[3, b])

    data = log_of(lambda day, a, b: -1 + interaction(a, b), sizes=(60, 60))
    pilot, codes = pilot_of(data).with_pairs().with_embeddings(), data.validation.codes()
    assert pilot.embeddings.vectors.table.shape[1] == 2
    found = pilot.mode(pilot.rows).logit(codes) + pilot.embeddings.logit(codes)
    true = -1 + interaction(*values_of(data, codes))
    assert (found - true).std() < true.std() / 2.5

    plain = pilot_of(log_of(lambda day, a, b: EFFECTS[0, a] + EFFECTS[1, b], sizes=(60, 60)))
    assert plain.with_embeddings().embeddings is None


def test_embeddings_of_many_fields_do_not_mimic_their_biases():
    random, names = np.random.default_rng(0), list("abcdefghij")
    day, values = random.uniform(0, 30, 40_000), random.integers(20, size=(40_000, 10))

    def logit_of(values):
        own = EFFECTS[2, values + 20 * np.arange(10)]
        return -2 + 0.05 * (own.sum(1) ** 2 - (own**2).sum(1))

    seen = np.where(random.random(len(day)) < expit(logit_of(values)), day, np.nan)
    frame = pd.DataFrame(values, columns=names).assign(click_time=day, conversion_time=seen)
    data = LogSource(categorical=names, time_unit="d", window="1d").with_frames(frame).load(0)
    pilot, codes = pilot_of(data).with_embeddings(), data.validation.codes()
    found = pilot.mode(pilot.rows).logit(codes) + pilot.embeddings.logit(codes)
    true = logit_of(np.transpose(values_of(data, codes)))
    assert (found - true).std() < true.std() / 2.2


def test_embeddings_find_an_interaction_of_ids_with_few_rows_each():
    def interaction(a, b):
        return 0.8 * EFFECTS[0, a] * EFFECTS[1, b]

    data = log_of(lambda day, a, b: -1.5 + interaction(a, b), rows=25_000, sizes=(500, 500))
    codes = data.validation.codes()
    found = pilot_of(data).with_embeddings().embeddings.logit(codes)
    assert np.corrcoef(found, interaction(*values_of(data, codes)))[0, 1] > 0.6


def test_codes_that_the_tables_have_no_room_for_get_embeddings_too(monkeypatch):
    def interaction(a, b):
        return 0.8 * EFFECTS[0, a] * EFFECTS[1, b]

    monkeypatch.setattr(embeddings, "_MOST_CODES", 100)
    data = log_of(lambda day, a, b: -1 + interaction(a, b), sizes=(200, 30))
    pilot, codes = pilot_of(data).with_embeddings(), data.validation.codes()
    found = pilot.mode(pilot.rows).logit(codes) + pilot.embeddings.logit(codes)
    true = -1 + interaction(*values_of(data, codes))
    assert (found - true).std() < true.std() / 2.5


def test_a_field_that_the_log_is_sorted_by_may_interact(monkeypatch):
    data = log_of(lambda day, a, b: a + 0.3 * b - 1, sizes=(2, 2))
    data = replace(data, train=data.train.take(np.argsort(data.train.field(0))))
    monkeypatch.setattr(piloting, "_INTERACTING_FIELDS", 1)
    assert pilot_of(data)._strongest == [0]


def test_a_pilot_of_a_sample_ends_where_one_of_all_rows_does(monkeypatch):
    data = log_of(lambda day, a, b: EFFECTS[0, a] + 0.5 * EFFECTS[1, b] - 1, sizes=(500, 10))
    rows, codes = Rows.held_out(data.train, data), data.validation.codes()
    whole = pilot_of(data).mode(rows).logit(codes)
    monkeypatch.setattr(piloting, "_MOST_ROWS", 8000)
    sampled = pilot_of(data)
    assert np.abs(sampled.estimate.logit(codes) - whole).mean() > 0.25
    assert np.abs(sampled.mode(rows).logit(codes) - whole).mean() < 0.06


def test_derivatives_stay_finite_and_signed_at_extreme_logits():
    logits, ones = np.array([-200.0, -20, 20, 200]), np.ones(4)
    for arrived in (ones, 1e-9 * ones):
        for label in (False, True):
            score, information = Likelihood(ones == label, arrived, ones).derivatives(logits)
            assert np.isfinite([score, information]).all()
            assert (information >= 0).all()
            assert (score * (1 if label else -1) >= 0).all()


def test_the_model_is_the_same_on_one_core_and_on_four(monkeypatch):
    data = SyntheticLogSource(rows=30_000, interactions=1.0).load(0)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    found = []
    for cores in (1, 4):
        monkeypatch.setattr(threads, "cores", lambda cores=cores: cores)
        [result] = fit(presets.load("auto"), replace(data), [Trial()])
        found.append(result.model.cvr(data.test.codes))
    assert "trees" in result.notes[1]
    assert (found[0] == found[1]).all()
