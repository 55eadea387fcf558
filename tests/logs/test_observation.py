"""Where observation ends, and what a weight is."""

import numpy as np
import pandas as pd
import pytest

from changing_logs import FIRST_DAY, World
from defcvr import DefcvrError
from defcvr.data.logs import LogSource
from defcvr.data.times import DAY


def source(frame, **settings):
    return LogSource(window="21d", **settings).with_frames(frame)


def lag(frame, **settings):
    snapshot = source(frame, **settings).open().snapshot
    return (snapshot.cutoff - snapshot.observed) / DAY


def to_the_day(frame):
    return frame.assign(**{name: frame[name].dt.floor("D") for name in list(frame)[:2]})


@pytest.mark.parametrize(("daily", "stale"), [(60, 6), (300, 1), (5000, 0.2), (300, 30)])
def test_a_feed_that_is_behind_is_found(daily, stale):
    assert lag(World(daily=daily).frame(stale)) == pytest.approx(stale, abs=100 / daily)


def test_it_is_found_in_whole_days_despite_stragglers_and_before_a_cut_off():
    frame = World(daily=300).frame(4)
    assert lag(to_the_day(frame)) == 4
    assert lag(frame, as_of=FIRST_DAY + pd.Timedelta(days=69)) == pytest.approx(3, abs=0.2)
    frame.loc[frame.index[-400], "conversion_time"] = frame["click_time"].max()
    assert lag(frame) == pytest.approx(4, abs=0.2)


def test_later_clicks_are_counted_and_not_trained_on():
    log = source(frame := World(daily=300).frame(3))
    data = log.load(0)
    later = data.facts["data/clicks_not_followed"]
    assert later == pytest.approx(900, rel=0.1)
    assert len(data.train) + len(data.validation) + later == len(log.clicks()) == len(frame)
    assert data.train.elapsed.min() > 0
    [note] = [note for note in data.notes if note.startswith("Assumed")]
    assert lag(frame, observed_until=note.partition("observed_until=")[2][:-1]) == 0


def test_test_labels_end_where_the_feed_does():
    cutoff = FIRST_DAY + pd.Timedelta(days=30)
    test = source(World(daily=300).frame(10), as_of=cutoff).load(0).test
    assert len(test.label) == pytest.approx(300 * (70 - 10 - 21 - 30), rel=0.07)


def test_steady_logs_and_closed_weekends_are_not_behind():
    assert not any(lag(World(seed, daily=20 + 30 * seed).frame()) for seed in range(12))
    frame = World(daily=1000).frame()
    frame.loc[frame["conversion_time"].dt.day_of_week >= 5, "conversion_time"] = pd.NaT
    assert frame["click_time"].max().day_of_week == 6
    assert lag(frame) == 0


def test_a_real_collapse_is_not_a_stop():
    for seed in range(6):
        world = World(seed, daily=400)
        assert lag(world.thin(world.day > 45, 0.95).frame()) == 0


def test_counts_are_evidence_as_their_clicks_are():
    rows = to_the_day(World(daily=3000, window=4).frame(1))[["click_time", "conversion_time"]]
    counts = rows.groupby(list(rows), dropna=False).size().rename("n").reset_index()
    one, other = source(rows).open().snapshot, source(counts, weight="n").open().snapshot
    assert other.stall.due == pytest.approx(one.stall.due, rel=0.1)
    assert other.counts["clicks_not_followed"] == one.counts["clicks_not_followed"] > 2500


@pytest.mark.parametrize(("column", "share"), [("click_time", 0.05), ("conversion_time", 1)])
def test_any_number_of_placeholders_is_stray(column, share):
    frame = World(daily=30).frame()
    rows = frame[frame["conversion_time"].isna()].sample(frac=share, random_state=0).index
    frame.loc[rows, column] = pd.Timestamp("2099-12-31")
    snapshot = source(frame).open().snapshot
    assert len(snapshot.strays) == len(rows)
    assert snapshot.elapsed.min() < 0.5


def test_the_last_conversions_of_a_complete_log_are_not_stray():
    for seed in range(10):
        world = World(seed, daily=40)
        snapshot = source(world.frame(stale=-30)).open().snapshot
        assert (len(snapshot.strays), np.isfinite(snapshot.delay).sum()) == (
            0,
            np.isfinite(world.arrival).sum(),
        )


def test_conversions_may_run_on_after_the_clicks():
    world = World(daily=300)
    snapshot = source(world.frame(stale=-10)).open().snapshot
    assert snapshot.observed == snapshot.cutoff
    assert snapshot.elapsed.min() == pytest.approx(10, abs=0.5)


@pytest.mark.parametrize("column", ["click_time", "conversion_time"])
@pytest.mark.parametrize("ahead", [2, 7, 27_000])
def test_one_time_in_the_future_changes_no_other_row(column, ahead):
    frame = World(daily=300).frame()
    stray = frame.tail(1).assign(conversion_time=pd.NaT)
    stray[column] = frame["click_time"].max() + pd.Timedelta(days=ahead)
    clean, strayed = (source(f).clicks() for f in (frame, pd.concat([frame, stray])))
    assert (strayed.converted[: len(clean)] == clean.converted).all()
    np.testing.assert_allclose(strayed.elapsed[: len(clean)], clean.elapsed, atol=0.1)


@pytest.mark.parametrize(
    ("converted", "otherwise", "message"),
    [(0, 0, "Every weight"), (59.9, 0, "revenue"), (59.9, np.nan, "revenue"), (0, 1, "converted")],
)
def test_weights_that_cannot_be_clicks_are_refused(converted, otherwise, message):
    frame = World(daily=20).frame()
    frame["w"] = np.where(frame["conversion_time"].notna(), converted, otherwise)
    with pytest.raises(DefcvrError, match=message):
        source(frame, weight="w").open().unchecked_snapshot.refuse_faults()


def test_a_heavy_row_is_limited_only_if_it_does_not_fit_its_day():
    frame = World(daily=300).frame().assign(w=1.0)
    day = frame[frame["click_time"].dt.day_of_year == 20]
    waiting, converted = (day.index[day["conversion_time"].isna() == x][0] for x in (True, False))
    frame.loc[waiting, "w"] = 90_000
    assert source(frame, weight="w").clicks().weight.max() == 100
    assert any("Limited the weight" in note for note in source(frame, weight="w").load(0).notes)
    frame.loc[converted, "w"] = 9_000
    weight = source(frame, weight="w").clicks().weight
    assert weight[[waiting, converted]].tolist() == [90_000, 9_000]


def test_values_and_bins_go_by_clicks_and_not_by_rows():
    frame = World(daily=2).frame().assign(x=lambda t: np.arange(len(t)), w=1)
    frame.loc[130:, "w"] = 60
    frame.loc[135, "campaign"] = "once"
    text, number = (
        source(frame, weight="w", categorical=["campaign"], numeric=["x"], bins=2)
        .load(0)
        .encoder.inputs
    )
    assert "once" in text.values
    assert number.edges[0] > 130
