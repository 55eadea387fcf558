"""From a click log to predictions."""

import numpy as np
import pyarrow as pa
import pytest

from defcvr.checks import known_truth
from defcvr.data.logs import LogSource, SyntheticLogSource
from defcvr.errors import NotApplicableError
from samples import predicted, trained

DAY = 86_400
METHODS = ["auto", "logreg_dfm", "logreg_fsiw", "logreg_piecewise"]


@pytest.fixture(scope="module")
def log():
    """With times in seconds from the start."""
    frame = SyntheticLogSource(rows=3000, mean_delay=3).frame().to_pandas()
    start = frame["clicked_at"].min().normalize()
    for name in ("clicked_at", "bought_at"):
        frame[name] = (frame[name] - start).dt.total_seconds()
    return frame


def predictions(method, frame, scored, time_unit="s"):
    source = LogSource(
        click_time="clicked_at",
        conversion_time="bought_at",
        categorical=["campaign", "site"],
        numeric=["price"],
        time_unit=time_unit,
        as_of="20d",
        window="10d",
    )
    data = source.with_frames(frame).load(0)
    [result] = trained(method, data)
    rows = pa.table(
        {name: pa.array(scored[name].tolist()) for name in ("campaign", "site", "price")}
    )
    return result.model.cvr(data.encoder.encode(rows))


@pytest.mark.parametrize("method", METHODS)
def test_deleting_everything_after_the_cut_off_changes_no_prediction(log, method):
    known = log[log["clicked_at"] < 20 * DAY].copy()
    known["bought_at"] = known["bought_at"].where(known["bought_at"] < 20 * DAY)
    np.testing.assert_array_equal(predictions(method, known, log), predictions(method, log, log))


@pytest.mark.parametrize("method", METHODS)
def test_seconds_and_days_give_the_same_model(log, method):
    days = log.assign(clicked_at=log["clicked_at"] / DAY, bought_at=log["bought_at"] / DAY)
    np.testing.assert_allclose(
        predictions(method, days, log, "d"), predictions(method, log, log), atol=1e-6
    )


def test_without_a_mature_row_the_delay_is_still_corrected_and_mature_says_why_not():
    source = SyntheticLogSource(rows=60_000, days=27, window="30d", mean_delay=5)
    data = source.load(0)
    assert data.facts["train/immature_share"] == 1
    naive, corrected = (trained(m, data, max_epochs=50)[0] for m in ("logreg", "logreg_dfm"))
    assert corrected.score < naive.score
    truth = data.test.true_cvr.mean()
    assert predicted(naive, data).mean() < 0.88 * truth
    verdict = known_truth("logreg_dfm", source, tolerance=0.05)
    assert verdict.unbiased, verdict
    with pytest.raises(NotApplicableError, match="older than the window"):
        trained("mature", data)
