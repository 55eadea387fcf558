"""One row scores as it does in a table, and is refused where it would be refused there."""

import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from functools import cache
from pathlib import Path
from uuid import UUID
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import defcvr
from defcvr.data.encoder import CONSTANT, Encoder
from defcvr.data.logs import streams
from defcvr.serving import storage
from defcvr.serving.members import Additive
from defcvr.serving.predict import PredictSettings, score
from defcvr.serving.predictor import Predictor
from served_samples import in_api, whole_model

ROW = {"campaign": "a", "user_id": 7, "price": 9.5, "clicked_at": "2024-03-31T02:30", "age": 2}
COMMAS = {"decimals": {"price": [","]}}
READINGS = [
    {},
    {"zone": "UTC", "missing": ["-1", "?", "2024-03-31 02:30", "1970-01-01"]},
    {"zone": "Europe/Paris", "timezone": "Europe/Paris", "conventions": COMMAS},
    {"zone": "Asia/Kathmandu", "timezone": "Asia/Kathmandu", "time_unit": "s", "missing": ["0"]},
    {"date_format": "%Y-%d-%m", "decimal": "comma"},
]

EMPTY = [None, float("nan"), "", " ", "NA", "null", "?", pd.NA, pd.NaT, np.float32("nan")]
ODD = [True, False, "True", "TRUE", float("inf"), 1e300, 10**400, 2**63, -1, -1.0, 0, [1], {"a": 1}]
ODD += [Decimal("9.5"), b"a", UUID(int=1), np.int64(7), np.float32(9.5), np.str_("a"), np.True_]
TEXTS = ["a", "A", " a\t", "\xa0a", "7", "7.0", "007", 7, 7.0, 9.5, "9.5", "rare", "later", "new"]
TEXTS += ["Zürich", "Zu\u0308rich", "zürich"]
NUMBERS = ["9.5", " 9.5", "9,5", "1.234", "1,234", "1,234.5", "1e1", "-1", "+3", "1_0", "\u0661"]
TIMES = ["2024-03-04", "03/04/2024", "2024-02-30", "2024-03-04T24:00", "20240304", 45355.5, "soon"]
TIMES += [date(2024, 3, 4), pd.Timestamp("2024-03-04 05:06:07.123456789"), datetime(1970, 1, 1)]
TIMES += [datetime(9999, 12, 31), np.datetime64("2024-03-04T05:06"), "2024-03-04T05:06:07Z"]


def cells(usual, rare):
    """Mostly the usual kind, so that most rows have no other."""
    other = st.sampled_from([*rare, *EMPTY, *ODD])
    return st.integers(0, 4).flatmap(lambda draw: other if draw == 4 else usual)


def with_text(values):
    return values | values.map(str)


ZONES = st.sampled_from([None, UTC, ZoneInfo("Europe/Paris"), timezone(timedelta(hours=-3.5))])
AROUND_SUMMER_TIME = st.datetimes(
    datetime(2024, 3, 30, 23), datetime(2024, 3, 31, 4), timezones=ZONES
)
STAMPS = AROUND_SUMMER_TIME | st.datetimes(
    datetime(2023, 1, 1), datetime(2025, 1, 1), timezones=ZONES
)
ROWS = st.fixed_dictionaries(
    {
        "campaign": cells(st.sampled_from(TEXTS) | st.text(max_size=2), []),
        "user_id": cells(with_text(st.integers(-1, 25) | st.integers(0, 25).map(float)), TEXTS),
        "price": cells(with_text(st.integers(-3, 25) | st.floats(-3, 25)), NUMBERS),
        "age": cells(with_text(st.floats(0, 20).map(lambda days: round(days, 3))), NUMBERS),
        "clicked_at": cells(with_text(STAMPS | st.integers(17 * 10**8, 18 * 10**8)), TIMES),
    }
)


@cache
def model(reading=0):
    return in_api(whole_model(), **READINGS[reading])


def outcome(function, *arguments, **keywords):
    try:
        return function(*arguments, **keywords)
    except defcvr.DefcvrError as error:
        return str(error).replace("The table", "The input")


def as_table(served, row, **question):
    table = {key: [value] for key, value in row.items()}
    scores = score(served.model_, table, PredictSettings(**question))
    return {name: pytest.approx(own.item(), rel=1e-12, nan_ok=True) for name, own in scores.items()}


@settings(max_examples=500, deadline=None, derandomize=True, database=None)
@example(ROW | {"price": 1e300}, 1)
@given(ROWS, st.integers(0, len(READINGS) - 1))
def test_any_row_scores_or_is_refused_as_in_a_table(row, reading):
    served, asked = model(reading), {"horizon": "3d", "elapsed": "age"}
    assert outcome(served.score_one, row, **asked) == outcome(as_table, served, row, **asked)


def test_usual_rows_make_no_table_and_score_as_among_others(monkeypatch):
    rows = [
        ROW | {"campaign": text, "user_id": user, "price": price, "clicked_at": time}
        for text, user, price, time in zip(
            [" a", "new", "7.0", None, "Zürich", "later"],
            [3.0, 19.0, np.nan, 4.0, 99.0, 0.0],
            ["0.1", "-7", "", "1.234", None, "3"],
            ["2024-03-04", None, "2024-03-05 23:59:59", "2024-03-06T01:00", "", "2024-03-07"],
            strict=True,
        )
    ]
    served, table = model(), pd.DataFrame(rows)
    expected = served.predict(table), served.predict(table, "2d"), served.predict_value(table)
    monkeypatch.delattr(streams, "read")
    found = [
        (
            served.predict_one(row),
            served.predict_one(row, "2d"),
            served.score_one(row)["expected_value"],
        )
        for row in rows
    ]
    assert {type(number) for numbers in found for number in numbers} == {float}
    np.testing.assert_allclose(np.transpose(found), expected, rtol=1e-12)


def test_keys_are_found_as_columns_are():
    served, expected = model(), model().predict_one(ROW)
    styled = {"Campaign": "a", "USER ID": 7, "price": 9.5, "clickedAt": ROW["clicked_at"], 3: [{}]}
    assert served.predict_one(styled) == served.predict_one(pd.Series(ROW)) == expected
    timeless = {key: value for key, value in ROW.items() if key != "clicked_at"}
    assert (
        served.predict_one(timeless) == served.predict_one(ROW | {"clicked_at": None}) != expected
    )
    assert served.predict_one(timeless | {"at": ROW["clicked_at"]}, click_time="at") == expected
    campaign, *others = whole_model().encoder.inputs
    encoder = replace(whole_model().encoder, inputs=(replace(campaign, name="utm.name"), *others))
    nested = in_api(replace(whole_model(), encoder=encoder))
    assert nested.predict_one(ROW | {"utm": {"name": "a"}}) == pytest.approx(expected, rel=1e-12)


def test_the_time_since_a_click_is_counted_up_to_as_of():
    found = model().score_one(ROW, as_of=datetime(2024, 4, 2, 2, 30))
    assert found == pytest.approx(model().score_one(ROW, elapsed="age"))
    assert list(found) == ["cvr", "expected_value", "cvr_pending"]


@pytest.mark.parametrize(
    ("row", "asked", "message"),
    [
        ({"campaing": "a"}, {}, "has no key 'campaign'. Rename 'campaing', or give it None"),
        ({}, {}, "has no key 'campaign'. Give it None"),
        (ROW | {"price": "\ud800"}, {}, "not valid Unicode"),
        ([ROW], {}, "a dict of its columns' values, not list"),
        (pd.DataFrame([ROW]), {}, "pass a table to predict"),
        (ROW | {"price": "cheap"}, {}, "column 'price': 'cheap' is not a number"),
        (ROW | {"campaign": ["a", "A"]}, {}, "not single values"),
        (ROW | {"age": -1}, {"elapsed": "age"}, "below 0"),
        (ROW, {"elapsed": 2.5}, "names the key that holds the days. Put 'age': 2.5"),
        (ROW, {"horizon": "30d"}, "longer than the model's window"),
        (ROW, {"horizon": ["1d"]}, "horizon=.* is not valid"),
        (ROW, {"as_of": "2024-01-01"}, "is after as_of"),
    ],
)
def test_bad_input_is_named(row, asked, message):
    with pytest.raises(defcvr.DefcvrError, match=message):
        model().score_one(row, **asked)


def test_predict_points_to_predict_one():
    with pytest.raises(defcvr.DefcvrError, match="score one row with predict_one"):
        model().predict(ROW)


def test_a_model_with_networks_or_without_features_scores_one_row():
    stored = Path(__file__).with_name("format_1")
    served = defcvr.load(stored / "crosses")
    for row in pd.read_csv(stored / "crosses_synthetic_rows.csv").to_dict("records"):
        for name, found in served.score_one(row, "3d", elapsed="days").items():
            assert found == pytest.approx(row[f"expected_{name}"], abs=1e-6, nan_ok=True)
    constant = Predictor(Encoder((CONSTANT,)), whole_model().curve, (Additive(0.0),))
    assert in_api(constant).predict_one({}) == 0.5


def test_a_used_model_pickles_and_follows_a_new_fit():
    served = in_api(whole_model())
    before = served.predict_one(ROW)
    assert pickle.loads(pickle.dumps(served)).predict_one(ROW) == before
    served.model_ = replace(served.model_, members=(Additive(-2000.0),))
    assert served.predict_one(ROW) < 1e-300


def test_threads_share_a_model_from_its_first_call():
    random = np.random.default_rng(0)
    rows = [
        ROW | {"user_id": user, "price": user / 2, "clicked_at": datetime(2024, 3, 1, hour)}
        for user, hour in random.integers(24, size=(100, 2)).tolist()
    ]

    def work(served, turn):
        if turn % 2:
            return served.predict(pd.DataFrame(rows), "3d").tolist()
        return [served.predict_one(row, "3d") for row in rows]

    # Scaling gives members that have built none of their tables yet.
    fresh = storage.restore(*storage.dump(whole_model()))
    shared = in_api(replace(fresh, members=tuple(each.scaled(1) for each in fresh.members)))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(8) as pool:
            found = list(pool.map(work, [shared] * 8, range(8)))
    finally:
        sys.setswitchinterval(interval)
    assert found == [work(model(), 0), work(model(), 1)] * 4
