import pickle

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

from defcvr.data.logs import LogSource
from defcvr.data.table import Clock
from defcvr.errors import DefcvrError
from logs.log_samples import (
    CLEAN,
    assert_same,
    framed,
    olist,
    outside_data,
    simulated,
    written,
)

TIMES = ["clicked_at", "bought_at"]


def pairs(*rows, **settings):
    """A source without features, from (click, conversion) pairs."""
    clicks = dict(zip(TIMES, map(list, zip(*rows, strict=True)), strict=True))
    return framed(clicks, categorical=[], numeric=[], **settings)


def test_the_cut_off_is_exclusive_and_the_window_inclusive():
    source = pairs(
        (0, 0), (0, 5), (0, 6), (8, 9), (8, 10), (10, 15), (10, 16), (14, None), (15, 19),
        time_unit="d", as_of=10, window="5d",
    )  # fmt: skip
    clicks, data = source.clicks(), source.load(0)
    assert data.clock == Clock(5, 1)
    np.testing.assert_array_equal(clicks.delay, [0, 5, np.nan, 1, np.nan])
    assert clicks.elapsed.tolist() == [10, 10, 10, 2, 2]
    assert data.test.label.tolist() == [True, False, False]
    assert data.eventual.tolist() == np.array([1, 1, 0, 1, 1], bool)[data.train.rows].tolist()
    assert data.notes[0].startswith("Cut-off: day 10. Window: 5 days.")
    assert "not counted: 1 conversion." in data.notes[1]
    assert source.replace(observed_until=13).load(0).test is None
    assert source.replace(observed_until=13).load(0).eventual is None
    assert len(source.replace(train_period="2d").clicks()) == 2
    assert len(source.replace(test_period="4d").load(0).test.label) == 2


def test_the_default_cut_off_is_the_end_of_the_last_tick():
    source = pairs(("2020-01-01", "2020-01-03 08:00:05"), ("2020-01-02", None))
    assert source.span().label(source.span().cutoff) == "2020-01-04"
    assert source.clicks().elapsed.tolist() == [3, 2]
    assert source.clicks().delay[0] == 2


@pytest.mark.parametrize("resolution", ["day", "hour", "second"])
def test_nothing_after_the_cut_off_matters(resolution):
    frame, cut = simulated(resolution=resolution), pd.Timestamp("2024-01-20")
    frame.loc[frame["clicked_at"] >= cut, TIMES] += pd.Timedelta(seconds=1)
    known = frame[frame["clicked_at"] < cut].copy()
    known["bought_at"] = known["bought_at"].mask(known["bought_at"] >= cut)
    assert_same(framed(frame, as_of=cut), framed(known, as_of=cut))


@pytest.mark.parametrize("resolution", ["day", "second"])
def test_the_same_log_in_seconds_and_days(tmp_path, resolution):
    frame = simulated(resolution=resolution)
    for unit, size in {"s": 1, "days": 86_400}.items():
        numbers = {n: (frame[n] - pd.Timestamp(0)).dt.total_seconds() / size for n in TIMES}
        text = frame.assign(**numbers).to_csv(index=False)
        assert_same(written(tmp_path, text, f"{unit}.csv", time_unit=unit), framed(frame))


def test_a_bare_window_is_refused_where_it_could_mean_seconds():
    with pytest.raises(DefcvrError, match="needs a unit"):
        pairs((0, 5), time_unit="s", window=3600).load(0)


def test_times_to_the_day_give_an_unbiased_rate():
    frame = simulated(rows=200_000, days=14, mean_delay=2, delay_dependence=0, base_rate=0.3)
    frame["clicked_at"] = frame["clicked_at"].dt.floor("D")
    data = framed(frame).load(0)
    train = data.train
    assert data.clock.resolution == 1
    assert (train.delay == 0).sum() > 1000
    assert train.converted.mean() < 0.27
    rate = train.converted.sum() / data.curve.arrived(train.elapsed).sum()
    assert rate == pytest.approx(0.3, abs=0.005)


def test_local_days_survive_the_change_to_summer_time():
    source = pairs(("2024-03-30", "2024-04-01"), ("2024-04-01", None), timezone="Europe/Paris")
    assert source.span().clock.resolution == 1
    assert source.clicks().elapsed.tolist() == [3, 1]
    assert source.groups().labels == ["2024-03-30", "2024-04-01"]


def test_a_seen_delay_stays_below_the_elapsed_time_in_float32():
    clicks = pairs((1, 10**8), time_unit="s", window="2000d").clicks()
    assert clicks.delay < clicks.elapsed


def test_a_conversion_before_its_click(tmp_path):
    source = written(tmp_path, CLEAN.replace(",,007", ",2024-03-01 00:00:07,007"))
    with pytest.raises(DefcvrError, match=r"1 row .*row 2: clicked .*negative_delay=drop.*=clip"):
        source.load(0)
    dropped = source.replace(negative_delay="drop")
    assert len(dropped.clicks()) == 3
    assert any(note.startswith("Dropped 1 row") for note in dropped.load(0).notes)
    assert source.replace(negative_delay="clip").clicks().delay[1] == 0


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"as_of": "2024-03-03"}, "None of the 2 clicks"),
        ({"as_of": "2023-01-01"}, "No click lies before the cut-off"),
        ({"as_of": "yesterday"}, "not a point in time"),
        ({"as_of": "2024-03-10T00:00Z"}, "dataset.timezone"),
        ({"observed_until": "2023-01-01"}, "No click lies before the cut-off"),
        ({"where": {"campaign": "Zurich"}}, "Did you mean 'Zürich'"),
        ({"propensity": "price"}, r"4 rows whose propensity in 'price' is not in \(0, 1\]"),
        ({"weight": "price"}, r"empty or negative weight in 'price' \(row 4\)"),
        ({"clicked": "price"}, "neither 0 nor 1"),
        ({"path": "nowhere/*.csv"}, "no file at nowhere"),
    ],
)
def test_refusals(tmp_path, settings, message):
    with pytest.raises(DefcvrError, match=message):
        written(tmp_path, CLEAN).replace(**settings).load(0)


def test_a_join_multiplies_no_row_and_counts_what_it_leaves_out():
    clicks = {"id": [1, 2, 1, 3, None], "clicked_at": [4, 1, 2, 3, 5]}
    conversions = {
        "ID": ["1", "1", "9", "3", None],
        "bought_at": [7, 5, 6, None, 6],
        "sum": [1] * 5,
    }
    settings = {"key": "id", "time_unit": "d", "categorical": [], "numeric": []}
    source = framed(clicks, conversions, **settings)
    np.testing.assert_array_equal(source.clicks().delay, [np.nan, 3, np.nan, np.nan])
    notes = " ".join(source.load(0).notes)
    for count in (
        "1 click with a repeated key",
        "2 conversions without a click",
        "1 conversion af",
    ):
        assert count in notes
    with pytest.raises(DefcvrError, match=r"'sum'.*leak the label"):
        source.replace(numeric=["sum"]).load(0)
    with pytest.raises(DefcvrError, match=r"Set dataset\.key"):
        source.replace(key=None).load(0)
    with pytest.raises(DefcvrError, match=r"Check dataset\.key"):
        framed(clicks, {"id": ["001"], "bought_at": [7]}, **settings).load(0)


def test_unclicked_displays_are_unobserved_and_not_trained_on():
    frame = simulated(selection=1)
    data = framed(frame, clicked="clicked", propensity="propensity").load(0)
    clicked = frame[frame["clicked"] == 1]
    np.testing.assert_array_equal(
        data.train.propensity, clicked["propensity"].iloc[data.train.rows]
    )
    assert len(data.train.store) == len(clicked)
    assert data.unobserved.share == pytest.approx(1 - len(clicked) / len(frame))
    assert data.unobserved.sample(np.random.default_rng(0), 7).shape == (7, 2)


def test_the_seed_draws_only_the_split():
    source = framed(simulated())
    one, other = source.load(0), source.load(1)
    assert len(one.validation) == 300
    assert sorted([*one.train.rows, *one.validation.rows]) == list(range(3000))
    assert one.encoder == other.encoder
    assert one.validation.rows.tolist() != other.validation.rows.tolist()


def test_replaying_grouping_and_writing_rows(tmp_path):
    frame = simulated().assign(id=range(100, 3100))
    whole = written(tmp_path, frame.to_parquet(), "log.parquet", key="id", window="7d")
    source = whole.at(whole.span().first_click // 1 + 14, test_days=2)
    assert source.as_of == "2024-01-15"
    log = whole.open()
    assert source.open(log).events is log.events
    assert_same(pickle.loads(pickle.dumps(source)), source)
    before = frame[frame["clicked_at"] < "2024-01-15"]
    after = frame[frame["clicked_at"].between("2024-01-15", "2024-01-17")]
    assert source.load(0).test.identity["id"].to_pylist() == after["id"].tolist()

    devices, days = source.groups("device"), source.groups()
    assert np.array(devices.labels)[devices.store].tolist() == before["device"].tolist()
    assert np.array(devices.labels)[devices.test].tolist() == after["device"].tolist()
    assert np.array(days.labels)[days.store].tolist() == [str(t)[:10] for t in before["clicked_at"]]
    counts = before["device"].value_counts()
    assert list(source.values("device").items()) == list(counts.items())
    assert len(source.replace(where={"device": counts.index[1]}).clicks()) == counts.iloc[1]

    source.write_rows(tmp_path / "weights.parquet", {"weight": np.arange(len(before)) / 2})
    rows = pq.read_table(tmp_path / "weights.parquet").to_pandas()
    assert rows.columns.tolist() == ["row", "id", "clicked_at", "weight"]
    assert (rows["id"] == rows["row"] + 99).all()
    assert (rows["weight"] == (rows["row"] - 1) / 2).all()
    with pytest.raises(DefcvrError, match="is an input"):
        source.write_rows(source.path, {})


def test_olist_trains_after_one_message():
    with pytest.raises(DefcvrError, match="1 row with a conversion before the click"):
        olist().load(0)
    source = olist(negative_delay="drop", categorical=["origin"], window="500d")
    assert source.load(0).clock.resolution == 1
    assert (len(source.clicks()), source.clicks().converted.sum()) == (7999, 841)


def test_repeat_purchases_has_the_published_counts():
    data = LogSource(
        path=outside_data("repeat_purchases"),
        click_time="first_purchase",
        conversion_time="repeat_purchase",
        as_of="2017-10-01",
        window="60d",
        test_period="14d",
    ).load(0)
    assert (len(data.train.store), len(data.test.label)) == (208_105, 14_658)
    assert data.test.label.mean() == pytest.approx(0.119, abs=0.0005)
