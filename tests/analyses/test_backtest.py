import numpy as np
import pandas as pd
import pytest

import defcvr
from defcvr.analyses import replay
from defcvr.cli.main import main
from defcvr.data.logs import LogSource
from defcvr.estimators.auto import planner
from defcvr.experiments.rolling import backtest_cutoffs
from defcvr.metrics.bootstrap import bootstrap
from defcvr.metrics.jackknife import day_blocks, ratio_margin
from user_samples import COLUMNS, arguments, exported

QUICK = COLUMNS | {"method": "logreg_dfm"}


def test_the_correction_pays_where_the_delay_is_long(tmp_path, capsys):
    clicks = exported(days=40, rows=12_000)
    clicks.to_parquet(path := tmp_path / "clicks.parquet")
    settings = "methods=[logreg_dfm]", "cutoffs=[2024-01-12,2024-01-18]"
    main(["backtest", *arguments(path), *settings, f"hydra.run.dir={tmp_path}"])
    result = defcvr.backtest(clicks, cutoffs=["2024-01-12", pd.Timestamp("2024-01-18")], **QUICK)
    assert result.pays
    assert "'logreg_dfm delay=mature' does not apply at 2024-01-12" in result.summary()
    assert result.summary() in capsys.readouterr().out
    chosen, ignoring, waiting = result.standings.values()
    assert (chosen.cutoffs, ignoring.cutoffs, waiting.cutoffs) == (2, 2, 1)
    assert ignoring.calibration.interval[1] < chosen.calibration.interval[0]

    written = pd.read_csv(tmp_path / "results.csv")
    alone = defcvr.CVRModel("logreg", as_of="2024-01-18", test_period="6d", **COLUMNS).fit(clicks)
    row = written.query("method == 'logreg_dfm delay=none' and cutoff == '2024-01-18'")
    assert row["test/log_loss"].item() == pytest.approx(alone.metrics_["test/log_loss"])
    segments = pd.read_csv(tmp_path / "segments.csv").query("method == 'logreg_dfm'")
    assert set(segments["segment"]) == {"50%_off", "<script>", "'=1+1", "a'b"}
    tested = clicks.query("'2024-01-12' <= clicked_at < '2024-01-24'")
    assert segments["actual"].sum() == tested["bought_at"].count()
    verdict, predicted = result.verdict(), segments["predicted"].sum()
    assert verdict.startswith("The correction pays")
    assert f"brought {tested['bought_at'].count():,} conversions" in verdict
    assert f"logreg_dfm predicted {predicted:,.0f}," in verdict
    assert f"bids {1 - ignoring.calibration.value:.0%} too low" in verdict
    assert "Waiting 14 days for final labels was possible at 1 of 2 cut-offs" in verdict
    assert "log loss" not in verdict
    assert "<script" not in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_results_do_not_depend_on_the_threads_and_equal_those_of_train(monkeypatch):
    clicks, tables = exported(), []
    for workers in (1, 2):
        monkeypatch.setattr(replay, "thread_count", lambda workers=workers: workers)
        result = defcvr.backtest(clicks, cutoffs=["2024-02-01", "2024-02-06"], **COLUMNS)
        tables.append(result.table.drop_columns("time/fit_s"))
    assert tables[0] == tables[1]
    alone = defcvr.CVRModel(as_of="2024-02-01", test_period="5d", **COLUMNS).fit(clicks)
    assert tables[0]["test/log_loss"][0].as_py() == pytest.approx(alone.metrics_["test/log_loss"])


def test_on_a_large_log_the_baselines_keep_the_choices_and_lose_nothing(monkeypatch):
    clicks, settings = exported(), COLUMNS | {"cutoffs": ["2024-02-06"]}
    own = defcvr.backtest(clicks, **settings).table.to_pandas()
    monkeypatch.setattr(planner, "_SEARCH_ROWS", 2 * len(clicks) // 3)
    kept = defcvr.backtest(clicks, **settings).table.to_pandas()
    assert own["val/log_loss"].notna().all()
    assert kept["val/log_loss"].notna().tolist()[:2] == [True, False]
    np.testing.assert_allclose(kept["test/log_loss"], own["test/log_loss"], rtol=0.005)


def test_it_does_not_pay_where_conversions_come_at_once():
    result = defcvr.backtest(exported(mean_delay=0.01), cutoffs=1, **QUICK)
    assert not result.pays
    assert result.verdict().startswith("The correction does not pay here")


def test_copies_of_the_clicks_are_no_further_evidence():
    clicks = exported(rows=3000)
    widths = []
    for log in (clicks, pd.concat([clicks] * 9).drop(columns="click_id", errors="ignore")):
        result = defcvr.backtest(log, cutoffs=1, **QUICK)
        widths.append(np.ptp(result.standings["logreg_dfm"].calibration.interval))
    assert widths[1] == pytest.approx(widths[0], rel=0.3)


def test_a_test_of_hours_says_what_its_intervals_leave_out():
    result = defcvr.backtest(exported(), cutoffs=1, test_period="12h", **QUICK)
    assert "fewer than 3 days" in result.summary()
    assert np.isfinite(result.standings["logreg_dfm"].calibration.interval).all()


@pytest.mark.parametrize(
    ("days", "order", "swing", "spread"),
    [(28, 1, 0, 0), (28, 1, 0, 1), (28, 20, 0, 0), (0.5, 20, 0, 0), (3, 20, 0, 0), (56, 1, 0.6, 0)],
    ids=["steady", "weights", "orders", "hours", "three days", "days in a row share a level"],
)
def test_intervals_cover_the_true_rate(days, order, swing, spread):
    """An order converts several clicks at once, and each day's level is the mean of three draws."""
    random, by_days, by_clicks = np.random.default_rng(0), [], []
    for draw in range(300):
        time = random.uniform(0, days, 3000 // order)
        level = 1 + swing * np.convolve(random.choice([-1, 1], 60), np.ones(3) / 3, "valid")
        label = random.random(len(time)) < 0.2 * level[time.astype(int)]
        time, label = np.repeat(time, order), np.repeat(label, order)
        weight = random.lognormal(0, spread, len(time))
        block, terms = day_blocks(time, weight), weight * [label, np.ones(len(time))]
        rate, margin = ratio_margin(*terms, block)
        by_days.append(abs(rate - 0.2) < margin)
        if draw < 20 and order > 1:
            low, high = bootstrap(lambda times, terms=terms: np.divide(*terms @ times), len(time))
            by_clicks.append(low < 0.2 < high)
    assert 0.9 <= np.mean(by_days) <= 0.99
    assert sum(by_clicks) <= 12


def test_blocks_are_runs_of_whole_days_of_about_equal_weight():
    time, weight = np.arange(0, 9, 0.5), np.repeat([2.0, 1.0], [2, 16])
    assert day_blocks(time, weight).tolist() == np.repeat(range(5), [2, 4, 4, 4, 4]).tolist()
    assert day_blocks(np.zeros(10), np.ones(10)).max() == 4


def test_blocks_that_agree_leave_the_margin_of_independent_clicks():
    label, block = np.tile([0.0, 1.0], 200), np.arange(400) // 80
    assert ratio_margin(label, np.ones(400), block) == pytest.approx((0.5, 0.049), abs=1e-3)
    assert ratio_margin(np.ones(1), np.ones(1), block[:1]) == (1, np.inf)


@pytest.mark.parametrize(
    ("settings", "days", "length"),
    [
        ({}, ["2024-01-26", "2024-01-31", "2024-02-05", "2024-02-10"], 5),
        ({"test_period": "1d", "as_of": "2024-02-01"}, [f"2024-01-{d}" for d in range(28, 32)], 1),
    ],
)
def test_default_tests_end_with_the_last_final_label(settings, days, length):
    source = LogSource(**COLUMNS, **settings).with_frames(exported())
    cutoffs, test_days = backtest_cutoffs(source.open(), 4)
    assert ([source.span().label(day) for day in cutoffs], test_days) == (days, length)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"window": "90d"}, "shorter dataset.window"),
        ({"cutoffs": ["2024-02-25"]}, "from when no label is final"),
        ({"cutoffs": ["soon"]}, "cutoffs=soon is not a point in time"),
        ({"cutoffs": 0}, "1 or more"),
        ({"test_period": "20d"}, "no room for 4 tests"),
        ({"method": "logreg"}, "corrects the delay"),
        ({"method": "ipsdef"}, "No cut-off can be replayed"),
        ({"by": "campain"}, "Did you mean 'campaign'"),
    ],
)
def test_refusals(settings, message):
    with pytest.raises(defcvr.DefcvrError, match=message):
        defcvr.backtest(exported(), **QUICK | settings)
