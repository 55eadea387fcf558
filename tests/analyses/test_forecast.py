import json

import numpy as np
import pandas as pd
import pytest

import defcvr
from defcvr.analyses.outlook import Outlook
from defcvr.cli.main import main
from defcvr.data.curve import estimate_curve
from defcvr.data.table import Clock, Table
from user_samples import COLUMNS, arguments, exported

CUTOFF = "2024-02-10"
QUICK = COLUMNS | {"method": "logreg_dfm", "as_of": CUTOFF}


@pytest.fixture(scope="module")
def daily():
    return defcvr.forecast(exported(), **QUICK)


def test_its_totals_agree_with_the_log(daily):
    clicks = exported().query(f"clicked_at < '{CUTOFF}'")
    total, table = daily.total, daily.table.to_pandas()
    assert total["observed"] == table["observed"].sum() == (clicks["bought_at"] < CUTOFF).sum()
    assert total["actual"] == clicks["bought_at"].count()
    assert total["expected"] == pytest.approx(table["expected"].sum())
    assert table["date"].iloc[[0, -1]].tolist() == ["2024-01-01", "2024-02-09"]
    assert table.eval("observed <= lower <= expected <= upper <= clicks").all()
    assert table.eval("observed == upper").tolist() == [True] * 26 + [False] * 14
    assert not daily.warnings


def test_nothing_after_the_cutoff_changes_it(daily):
    known = exported().query(f"clicked_at < '{CUTOFF}'")
    known = known.assign(bought_at=known["bought_at"].where(known["bought_at"] < CUTOFF))
    blind = defcvr.forecast(known, **QUICK)
    assert blind.table.equals(daily.table)
    assert daily.hindsight()
    assert not blind.hindsight()


def test_the_command_agrees_and_keeps_names_as_text(tmp_path, capsys):
    exported().to_csv(path := tmp_path / "clicks.csv", index=False)
    settings = "method=logreg_dfm", f"dataset.as_of={CUTOFF}", "by=campaign"
    main(["forecast", *arguments(path), *settings, f"hydra.run.dir={tmp_path}"])
    result, written = (
        defcvr.forecast(exported(), by="campaign", **QUICK),
        pd.read_csv(tmp_path / "forecast.csv"),
    )
    assert written["campaign"].tolist() == ["50%_off", "<script>", "'=1+1", "a'b"]
    pd.testing.assert_frame_equal(written.iloc[:, 1:], result.table.to_pandas().iloc[:, 1:])
    assert json.loads((tmp_path / "metrics.json").read_text()) == result.total
    assert result.summary() in capsys.readouterr().out
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "<script" not in page
    assert "&lt;script&gt;" in page


def test_weights_scale_the_totals(daily):
    doubled = defcvr.forecast(exported().assign(w=2), weight="w", **QUICK).total
    for name in ("observed", "expected", "lower", "upper"):
        assert doubled[name] == pytest.approx(2 * daily.total[name], abs=2.5)


@pytest.mark.parametrize("method", ["logreg", "logreg_dfm"])
def test_the_log_corrects_a_model_that_misses_the_drift_and_the_delays_shape(method):
    clicks = exported(rows=60_000, drift=1.5, delay_shape="two_peaks")
    total = defcvr.forecast(clicks, **QUICK | {"method": method}).total
    assert total["to_come"] == pytest.approx(total["actual"] - total["observed"], rel=0.08)


def test_a_log_with_no_open_click_is_final(tmp_path):
    result = defcvr.forecast(exported(follow_up=20), **QUICK | {"as_of": "2024-04-01"})
    assert result.total["lower"] == result.total["upper"] == result.total["observed"]
    assert "final" in result.write(tmp_path).read_text(encoding="utf-8")


def covered(random, click_spread, conversion_spread):
    """Whether the intervals of the total and of the latest days hold, on 40 days of clicks."""
    day = np.repeat(np.arange(40), 600)
    elapsed, delay = 40.0 - day, random.geometric(0.25, len(day)) - 1.0
    arrival = np.minimum(day + delay, 99).astype(int)
    effect = (
        random.normal(0, click_spread, 40)[day] + random.normal(0, conversion_spread, 100)[arrival]
    )
    label = (random.random(len(day)) < 0.2 * (1 + effect)) & (delay <= 10)
    seen = label & (delay < elapsed)
    clicks = Table(np.zeros((len(day), 1), np.int32), seen, np.where(seen, delay, np.nan), elapsed)
    curve = estimate_curve(clicks.delay, elapsed, Clock(10, 1))
    cvr, arrived = np.full(len(day), curve.rate(clicks)), curve.arrived(elapsed)
    outlook = Outlook(clicks, curve, cvr, arrived)
    held = []
    for group in (0 * day, day):
        (lower, upper), came = outlook.bounds(group, False), np.bincount(group, label & ~seen)
        held.append(((lower <= came) & (came <= upper))[-5:].mean())
    return held


@pytest.mark.parametrize("spreads", [(0, 0), (0.3, 0), (0, 0.3)])
def test_intervals_cover_also_when_days_differ(spreads, monkeypatch):
    monkeypatch.setattr("defcvr.analyses.outlook._REPEATS", 15)
    monkeypatch.setattr("defcvr.analyses.levels._WALKS", [0, 0.015])
    random = np.random.default_rng(0)
    total, days = np.mean([covered(random, *spreads) for _ in range(120)], 0)
    assert 0.8 < total < 0.97
    assert 0.85 < days < 0.95
