import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import defcvr
from defcvr.cli.main import main
from defcvr.data.io import inputs
from user_samples import COLUMNS, exported, fitted

STORED = Path(__file__).with_name("format_1")


@pytest.fixture(autouse=True)
def rows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fitted().save("model")
    rows = exported().head(200)
    rows.to_csv("new.csv", index=False)
    return rows


def predict(*settings, input="new.csv", output="scored.csv", model="model"):
    main(["predict", f"model={model}", f"input={input}", f"output={output}", *settings])
    return pd.read_csv(output) if output.endswith(".csv") else pd.read_parquet(output)


@pytest.mark.parametrize("kind", ["crosses", "auto"])
def test_a_model_of_format_1_still_predicts_its_stored_numbers(kind):
    asked = "horizon=3d", "elapsed=days"
    scored = predict(*asked, model=STORED / kind, input=STORED / f"{kind}_synthetic_rows.csv")
    for name in ("cvr", "cvr_horizon", "cvr_pending"):
        np.testing.assert_allclose(scored[name], scored[f"expected_{name}"], atol=1e-6)


def test_rows_keep_their_order_across_batches(rows, monkeypatch):
    rows.to_parquet("new.parquet")
    monkeypatch.setattr(inputs, "BATCH", 16)
    scored = predict(input="new.parquet", output="scored.parquet")
    pd.testing.assert_frame_equal(scored.drop(columns="cvr"), pd.read_parquet("new.parquet"))
    np.testing.assert_allclose(scored["cvr"], fitted().predict(rows), atol=1e-6)
    assert {p.name for p in Path().iterdir()} == {
        "model",
        "new.csv",
        "new.parquet",
        "scored.parquet",
    }


def test_it_reports_unseen_values_and_blank_rows(capsys):
    Path("new.csv").write_text("id,campaign,device,price\n1,new,device_1,3\n,,,\n2,a'b,,\n")
    assert len(predict()) == 2
    assert "training: campaign 50.0% (1).\nSkipped 1 blank row." in capsys.readouterr().out


def test_a_header_alone_gives_a_header():
    Path("new.csv").write_text("campaign,device,price\n")
    assert list(predict("horizon=1d"))[-2:] == ["cvr", "cvr_horizon"]


def test_an_inputs_own_cvr_gives_way(rows):
    rows.assign(cvr=7, input_cvr=8).to_csv("new.csv", index=False)
    scored = predict()
    assert scored[["input_input_cvr", "input_cvr"]].iloc[0].tolist() == [7, 8]
    assert scored["cvr"].max() < 1


def test_ratings_score_as_in_their_run():
    main(["train", "method=mf", "trainer.max_epochs=3", "hydra.run.dir=run"])
    scored = predict(model="run/model", input="run/predictions.parquet")
    np.testing.assert_allclose(scored["cvr"], scored["input_cvr"], atol=1e-6)


def test_converting_early_or_still_adds_up_to_the_rate(rows):
    rows.assign(days=3).to_csv("new.csv", index=False)
    scored = predict("horizon=3d", "elapsed=days")
    early = scored["cvr_horizon"]
    assert (early < 0.9 * scored["cvr"]).all()
    np.testing.assert_allclose(
        early + (1 - early) * scored["cvr_pending"], scored["cvr"], atol=1e-5
    )


def test_at_day_resolution_a_horizon_includes_its_last_day():
    clicks = exported(resolution="day")
    model = defcvr.CVRModel("logreg_dfm", **COLUMNS).fit(clicks)
    np.testing.assert_allclose(model.predict(clicks, "14d"), model.predict(clicks), atol=1e-6)
    early = clicks.head(6000)
    share = (early["bought_at"] - early["clicked_at"] <= pd.Timedelta("1D")).mean()
    assert model.predict(early, "1d").mean() == pytest.approx(share, rel=0.12)


def test_click_times_give_the_elapsed_time(rows):
    rows.loc[0, "clicked_at"] = None
    days = (pd.Timestamp("2024-01-16") - rows["clicked_at"]) / pd.Timedelta("1D")
    rows.assign(days=days).to_csv("new.csv", index=False)
    pending = predict("click_time=clicked_at", "as_of=2024-01-16")["cvr_pending"]
    np.testing.assert_allclose(pending, predict("elapsed=days")["cvr_pending"], atol=1e-6)
    assert pending.isna().sum() == 1
    assert (pending[days > 14.01] == 0).all()
    assert (pending[days < 14] > 0).all()


def test_a_stored_model_reads_a_lone_row_as_training_read_it():
    clicks = exported().assign(price=lambda rows: rows["price"].rank() / 2)
    clicks.to_csv("log.tsv", sep="\t", decimal=",", date_format="%d/%m/%Y %H:%M", index=False)
    model = defcvr.CVRModel("logreg", **COLUMNS).fit("log.tsv")
    model.save("european")
    Path("new.csv").write_text("campaign\tdevice\tprice\tat\na\tb\t3.000\t02/01/2024\n")
    scored = predict("click_time=at", "as_of=2024-01-05", model="european")
    meant = {"campaign": ["a"] * 2, "device": ["b"] * 2, "price": [3000, 3], "days": [3] * 2}
    right, wrong = model.predict_pending(meant, elapsed="days")
    assert scored["cvr_pending"][0] == pytest.approx(right, abs=1e-6)
    assert right != pytest.approx(wrong, abs=1e-4)


def test_an_input_may_be_spelled_unlike_the_training_data():
    Path("new.csv").write_bytes("campaign,device,price\nZürich,device_1,?\n".encode("cp1252"))
    assert predict("dataset.encoding=cp1252", "dataset.missing=[?]")["campaign"][0] == "Zürich"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["output=new.csv"], "is an input"),
        (["output=model/model.json"], "holds a model"),
        (["output=model/scored.csv"], "holds a model"),
        (["model=elsewhere"], "There is no model"),
        (["horizon=15d"], "longer than the model's window"),
        (["horizon=soon"], "horizon=soon is not valid"),
        (["click_time=clicked_at"], "Set as_of"),
        (["as_of=2024-01-02"], "needs click_time"),
        (["click_time=clicked_at", "as_of=2024-01-02"], r"row \d+, .* is after as_of"),
        (["click_time=clicked_at", "elapsed=price"], "not both"),
        (["elapsed=campaign"], "is not a number"),
    ],
)
def test_a_refusal_changes_no_file(settings, message):
    Path("scored.csv").write_text("earlier")
    before = {path: path.read_bytes() for path in Path().rglob("*.*")}
    with pytest.raises(SystemExit, match=message):
        predict(*settings)
    assert {path: path.read_bytes() for path in Path().rglob("*.*")} == before


def test_it_needs_no_lightning():
    code = (
        "import sys; from defcvr.cli.main import main; main(); "
        "assert not {'pytorch_lightning', 'torchmetrics', 'matplotlib'} & set(sys.modules)"
    )
    settings = "predict", "model=model", "input=new.csv", "output=scored.csv"
    subprocess.run([sys.executable, "-c", code, *settings], check=True)


def test_predicting_does_not_import_what_fits_the_cohort_model():
    code = (
        "import sys, defcvr.serving.predict; assert 'defcvr.cohorts.inference' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
