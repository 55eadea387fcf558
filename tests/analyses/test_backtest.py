import pandas as pd
import pytest

import defcvr
from defcvr.cli.main import main
from defcvr.data.logs import LogSource
from defcvr.experiments.rolling import backtest_cutoffs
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
    assert ignoring.calibration.interval[1] < 0.8 < chosen.calibration.interval[0]

    written = pd.read_csv(tmp_path / "results.csv")
    alone = defcvr.CVRModel("logreg", as_of="2024-01-18", test_period="6d", **COLUMNS).fit(clicks)
    row = written.query("method == 'logreg_dfm delay=none' and cutoff == '2024-01-18'")
    assert row["test/log_loss"].item() == pytest.approx(alone.metrics_["test/log_loss"])
    segments = pd.read_csv(tmp_path / "segments.csv").query("method == 'logreg_dfm'")
    assert set(segments["segment"]) == {"50%_off", "<script>", "'=1+1", "a'b"}
    tested = clicks.query("'2024-01-12' <= clicked_at < '2024-01-24'")
    assert segments["actual"].sum() == tested["bought_at"].count()
    assert "<script" not in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_it_does_not_pay_where_conversions_come_at_once():
    result = defcvr.backtest(exported(mean_delay=0.01), cutoffs=1, **QUICK)
    assert not result.pays
    assert result.verdict().startswith("The correction does not pay here")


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
