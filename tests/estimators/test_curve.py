import math

import numpy as np
import pytest
from pytest import approx

from defcvr.data.curve import DelayCurve, estimate_curve
from defcvr.data.table import Clock
from defcvr.errors import DefcvrError
from samples import censored, dataset, planted

TIMES = np.array([0.5, 1, 2, 4, 8, 16])


@pytest.mark.parametrize(("span", "error"), [(40, 0.01), (8, 0.03)])
def test_censoring_is_undone_and_a_tail_stands_for_what_was_not_followed(span, error):
    data = planted(mean=4, span=span, rows=200_000)
    assert data.curve.arrived(TIMES) == approx(-np.expm1(-TIMES / 4), abs=error)
    assert data.curve.rate(data.train) == approx(0.3, abs=error / 2)
    assert data.curve.follow_up <= span


def test_whole_days_two_peaks_a_window_and_a_drifting_rate():
    random, rows = np.random.default_rng(0), 200_000
    elapsed, delay = random.integers(1, 21, rows), random.choice([0, 7], rows, p=[0.4, 0.6])
    label = random.random(rows) < 0.05 + 0.02 * elapsed
    curve = dataset(censored(label, delay, elapsed), clock=Clock(10, 1)).curve
    assert curve.arrived([0, 1, 7, 8, 11, 99]) == approx([0, 0.4, 0.4, 1, 1, 1], abs=0.01)


def test_weights_count_like_repeated_rows():
    delay, elapsed = np.tile([1.0, 3.0], 50), np.full(100, 9.0)
    curve = estimate_curve(delay, elapsed, Clock(5, 1), np.tile([3.0, 1.0], 50))
    assert curve.arrived(2) == approx(0.75)


@pytest.mark.parametrize("window", [math.inf, 3.0])
@pytest.mark.parametrize("delay", [[0.0], [0.0, 0.0, 0.0], [1.5], [0.2, 0.2, 1.9]])
def test_a_few_conversions_give_a_proper_curve(window, delay):
    curve = estimate_curve(np.array(delay), np.full(len(delay), 2.0), Clock(window))
    assert (np.diff(curve.times) > 0).all()
    assert (np.diff(curve.shares) >= 0).all()
    assert (curve.shares[0], curve.shares[-1]) == (0, 1)
    assert DelayCurve.from_json(curve.to_json()) == curve


def test_no_conversion_is_refused():
    with pytest.raises(DefcvrError, match="No conversion"):
        estimate_curve(np.full(3, np.nan), np.ones(3), Clock())
