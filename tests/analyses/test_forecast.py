import json

import pandas as pd
import pytest

import defcvr
from defcvr.cli.main import main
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


def test_a_row_of_weight_two_is_two_rows():
    clicks = exported()
    weighted = defcvr.forecast(clicks.assign(w=2), weight="w", **QUICK).total
    repeated = defcvr.forecast(pd.concat([clicks, clicks]), **QUICK).total
    for name in ("clicks", "observed", "actual"):
        assert weighted[name] == repeated[name]
    for name in ("expected", "lower", "upper"):
        assert weighted[name] == pytest.approx(repeated[name], abs=0.03 * repeated["to_come"])


def test_small_weights_only_scale_the_totals(daily):
    halved = defcvr.forecast(exported().assign(w=0.5), weight="w", **QUICK).total
    for name in ("clicks", "observed", "expected", "lower", "upper"):
        assert halved[name] == pytest.approx(daily.total[name] / 2, abs=1)


@pytest.mark.parametrize("method", ["logreg", "logreg_dfm"])
def test_the_log_corrects_a_model_that_misses_the_drift_and_the_delays_shape(method):
    clicks = exported(rows=60_000, drift=1.5, delay_shape="two_peaks")
    total = defcvr.forecast(clicks, **QUICK | {"method": method}).total
    assert total["to_come"] == pytest.approx(total["actual"] - total["observed"], rel=0.08)


def test_a_log_with_no_open_click_is_final(tmp_path):
    result = defcvr.forecast(exported(follow_up=20), **QUICK | {"as_of": "2024-04-01"})
    assert result.total["lower"] == result.total["upper"] == result.total["observed"]
    assert "final" in result.write(tmp_path).read_text(encoding="utf-8")
