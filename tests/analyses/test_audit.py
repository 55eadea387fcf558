import json
import re

import numpy as np
import pandas as pd
import pytest

from defcvr.analyses.audit import audit
from defcvr.data.logs import SyntheticLogSource
from defcvr.data.simulate.clicks import SHAPES
from logs import log_samples
from logs.log_samples import CLEAN, framed, olist, simulated, written


@pytest.fixture
def frame():
    return simulated(rows=20_000, days=50, mean_delay=3)


def only_finding(source, kind):
    [finding] = audit(source).findings
    assert finding.kind == kind
    return str(finding)


@pytest.mark.parametrize("shape", SHAPES)
def test_a_clean_log_raises_nothing_and_its_rate_is_recovered(shape):
    source = SyntheticLogSource(rows=60_000, days=45, delay_shape=shape, selection=1)
    result = audit(source)
    assert result.findings == ()
    truth = log_samples.truth(source)[0].mean()
    assert result.figures["corrected_cvr"] == pytest.approx(truth, rel=0.06)
    assert result.figures["population_cvr"] == pytest.approx(source.base_rate, rel=0.08)
    assert shape == "none" or result.figures["raw_cvr"] < 0.92 * truth


def test_the_correction_lifts_the_latest_days():
    days = audit(SyntheticLogSource(rows=300_000)).by_day.to_pandas().tail(3)
    assert days["date"].tolist() == ["2024-01-26", "2024-01-27", "2024-01-28"]
    assert (days["raw_cvr"] < 0.07).all()
    np.testing.assert_allclose(days["corrected_cvr"], 0.15, rtol=0.2)


def test_impossible_rows_are_reported_and_not_refused(frame):
    frame.loc[:2, "bought_at"] = pd.Timestamp("2023-12-01")
    frame.loc[5, "clicked_at"] = pd.NaT
    result = audit(framed(frame))
    assert [finding.kind for finding in result.findings] == ["impossible_rows"] * 2
    assert "3 rows with a conversion before the click" in result.summary()
    assert result.figures["clicks"] == len(frame) - 4


def remedied(frame, message):
    """The audit with the setting that the message advises."""
    name, value = re.search(r"dataset\.(\w+)=([\w:-]+)", message).groups()
    return audit(framed(frame, **{name: value}))


@pytest.mark.parametrize(
    ("first", "last", "setting"), [("01-05", "01-10", "train_period"), ("02-08", "02-13", "as_of")]
)
def test_a_gap_in_tracking_and_its_remedy(frame, first, last, setting):
    truth = audit(framed(frame)).figures["corrected_cvr"]
    lost = frame["bought_at"].between(f"2024-{first}", f"2024-{last} 23:59:59")
    frame.loc[lost, "bought_at"] = pd.NaT
    message = only_finding(framed(frame), "tracking_gap")
    assert f"no conversion from 2024-{first} to 2024-{last}" in message
    assert f"dataset.{setting}=" in message
    assert audit(framed(frame)).figures["corrected_cvr"] < 0.92 * truth
    mended = remedied(frame, message)
    assert mended.findings == ()
    assert mended.figures["corrected_cvr"] == pytest.approx(truth, rel=0.04)


def test_a_gap_at_the_end_needs_no_remedy_unless_the_user_denies_it(frame):
    truth = audit(framed(frame)).figures["corrected_cvr"]
    frame.loc[frame["bought_at"] >= "2024-02-15", "bought_at"] = pd.NaT
    assert "Conversions stop at 2024-02-14" in only_finding(framed(frame), "tracking_gap")
    denied = only_finding(framed(frame, observed_until="2024-02-20"), "tracking_gap")
    for result in audit(framed(frame)), remedied(frame, denied):
        assert result.figures["clicks"] == len(frame)
        assert result.figures["corrected_cvr"] == pytest.approx(truth, rel=0.02)


def test_a_surge(frame):
    waiting = frame["bought_at"].isna() & frame["clicked_at"].between("2024-01-25", "2024-02-03")
    frame.loc[frame.index[waiting][::20], "bought_at"] = pd.Timestamp("2024-02-03 12:00:01")
    assert "A surge on 2024-02-03: " in only_finding(framed(frame), "surge")


def test_a_window_that_cuts_off_much_of_the_delay_and_its_remedy(frame):
    result = audit(framed(frame, window="2d", as_of="2024-02-19"))
    [finding] = result.findings
    assert finding.kind == "short_window"
    assert "came after the window" in result.verdict()
    assert remedied(frame, finding.remedy).figures["late_share"] < 0.06


def test_counts_of_clicks_are_audited_like_the_clicks(frame):
    days = frame[["clicked_at", "bought_at"]].apply(lambda times: times.dt.floor("D"))
    counts = days.groupby(list(days), dropna=False).size().rename("n").reset_index()
    bare = {"categorical": [], "numeric": []}
    rows, counted = audit(framed(days, **bare)), audit(framed(counts, weight="n", **bare))
    for name in ("clicks", "conversions", "immature_share", "corrected_cvr"):
        assert counted.figures[name] == pytest.approx(rows.figures[name], rel=1e-3)
    assert counted.findings == ()


def test_closing_at_weekends_is_no_gap(frame):
    frame.loc[frame["bought_at"].dt.day_of_week >= 5, "bought_at"] = pd.NaT
    assert audit(framed(frame)).findings == ()


def test_a_stray_time(frame):
    frame.loc[0, "bought_at"] = pd.Timestamp("2042-01-05")
    findings = audit(framed(frame)).findings
    assert "2042-01-05" in next(str(each) for each in findings if each.kind == "stray_times")


def test_short_follow_up():
    only_finding(SyntheticLogSource(rows=20_000, days=8, mean_delay=10), "short_follow_up")


@pytest.mark.parametrize(
    ("kind", "converted", "otherwise"),
    [("categorical", "card", None), ("categorical", None, "open"), ("numeric", 9.5, 0.0)],
)
def test_a_leaking_feature_is_named(frame, kind, converted, otherwise):
    frame["leak"] = np.where(frame["bought_at"].notna(), converted, otherwise)
    frame["sparse"] = np.where(frame.index % 50 == 0, converted, otherwise)
    source = framed(frame, as_of="2024-01-30", **{kind: ["sparse", "leak"]})
    assert "'leak' leaks the label" in only_finding(source, "leak")


def test_poor_overlap():
    only_finding(SyntheticLogSource(rows=40_000, selection=4), "poor_overlap")


@pytest.mark.parametrize("rows", [[1], [2], [1, 2, 3, 4]])
def test_tiny_logs_get_a_report(tmp_path, rows):
    lines = CLEAN.splitlines()
    result = audit(written(tmp_path, "\n".join(lines[row] for row in [0, *rows])))
    assert "few_conversions" in [finding.kind for finding in result.findings]
    assert "too few" in result.write(tmp_path).read_text(encoding="utf-8")


def test_the_report_is_self_contained_and_keeps_text_as_text(tmp_path, frame):
    name = "<script>a'b=1+1 50%_off"
    frame[name] = frame["bought_at"].notna()
    result = audit(
        framed(frame.assign(campaign=name), categorical=[name], where={"campaign": name})
    )
    page = result.write(tmp_path).read_text(encoding="utf-8")
    assert name in result.summary()
    assert "<script>" not in page
    assert page.count("&lt;script&gt;") == 2
    assert page.count('src="') == page.count('src="data:') == 3
    assert json.loads((tmp_path / "metrics.json").read_text()) == result.figures
    assert pd.read_csv(tmp_path / "by_day.csv")["clicks"].sum() == len(frame)


def test_olist():
    result = audit(olist(categorical=["origin", "lead_type"]))
    negative, leak, gap, window = map(str, result.findings)
    assert "1 row with a conversion before the click" in negative
    assert "'lead_type' leaks" in leak
    assert "no conversion from 2017-06-14 to 2017-12-04" in gap
    assert "34% of the conversions seen came later" in window
    assert "does not distort" not in result.verdict()
