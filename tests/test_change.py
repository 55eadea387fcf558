"""`auto` and `forecast`, as users call them, on logs in which something happens."""

import numpy as np
import pandas as pd
import pytest

import defcvr
from changing_logs import CAMPAIGNS, World, bids
from defcvr.cli.main import main


def fitted(world, frame=None, **settings):
    frame = world.frame() if frame is None else frame
    return defcvr.CVRModel(**world.settings | settings).fit(frame)


def forecast(world, frame, **settings):
    return defcvr.forecast(frame, method="logreg_dfm", **world.settings | settings)


def assert_near(found, tolerance, **others):
    assert found == pytest.approx(dict.fromkeys(CAMPAIGNS, 1) | others, rel=tolerance)


def test_stale_conversions_lower_neither_bids_nor_forecasts():
    world = World(shape="exponential")
    assert_near(bids(model := fitted(world, world.frame(stale=4))), 0.1)
    assert sum(note.startswith("Assumed that") for note in model.notes_) == 1
    total = forecast(world, world.frame(stale=4)).total
    assert total["lower"] <= np.isfinite(world.arrival).sum() <= total["upper"]


def test_a_campaign_that_halved_is_bid_less_everywhere(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    model = fitted(World(daily=2500).fall(12, "main"))
    assert_near(bids(model), 0.17, main=0.5)
    assert any(note.startswith("Changes in campaign") and "main -" in note for note in model.notes_)
    model.save(tmp_path / "model")
    assert bids(defcvr.load(tmp_path / "model")) == bids(model)
    model.to_onnx(path := tmp_path / "model.onnx")
    rows = {"campaign": np.array([*CAMPAIGNS, "unseen"], object)}
    [served] = onnxruntime.InferenceSession(path).run(None, rows)
    np.testing.assert_allclose(served, model.predict(rows), atol=1e-6)


def test_a_sale_is_named_and_not_bid_on():
    model = fitted(World().sale())
    assert_near(bids(model), 0.15)
    assert any(note.startswith("A surge") for note in model.notes_)


def test_a_week_after_a_steep_fall_the_bids_have_followed():
    world = World(daily=750, days=40, window=7, shape="exponential")
    world.thin(world.day > world.days - 7, 0.6)
    assert np.mean(list(bids(fitted(world)).values())) == pytest.approx(0.4, abs=0.13)


def test_months_without_tracking_at_the_start_do_not_lower_the_bids():
    assert_near(bids(fitted(World(days=120, daily=800).outage(120, 75))), 0.12)


def test_a_new_slow_campaign_is_forecast_with_its_own_delay():
    world = World(daily=3000).launch("slow", 9)
    table = forecast(world, world.frame(), by="campaign").table.to_pandas().set_index("campaign")
    slow, final = table.loc["slow"], np.isfinite(world.arrival[world.of("slow")]).sum()
    assert slow["lower"] <= final <= slow["upper"]
    assert slow["expected"] == pytest.approx(final, rel=0.25)


def test_a_short_training_period_takes_long_delays_from_earlier_clicks():
    world = World(daily=5000, days=50)
    assert_near(bids(fitted(world, train_period="6d")), 0.25)
    # Their rate stays out of it.
    world.thin(world.day < world.days - 6.5, 0.6)
    assert_near(bids(fitted(world, train_period="6d")), 0.25)


@pytest.mark.parametrize("delay", ["none", "exponential", "mature"])
def test_every_delay_correction_follows_a_change(delay):
    world = World(window=7, days=90, daily=600).fall(45)
    assert np.mean([*bids(fitted(world, delay=delay)).values()]) == pytest.approx(0.5, rel=0.13)


# Early stopping on a few thousand rows is noisy. Flattened rates would be 40 to 90% off.
@pytest.mark.parametrize(
    ("method", "tolerance"), [("auto", 0.07), ("counting", 0.1), ("logreg_dfm", 0.25)]
)
def test_counts_and_samples_give_the_rates_of_their_clicks(method, tolerance):
    world = World(daily=600)
    rows = world.frame()
    rows = rows.assign(**{name: rows[name].dt.floor("D") for name in list(rows)[:2]})
    counts = rows.groupby(list(rows), dropna=False).size().rename("n").reset_index()
    converted = rows["conversion_time"].notna()
    sample = rows.assign(n=np.where(converted, 1, 20))[converted | (rows.index % 20 == 0)]
    whole = bids(fitted(world, rows, method=method))
    for frame in counts, sample:
        assert bids(fitted(world, frame, method=method, weight="n")) == pytest.approx(
            whole, rel=tolerance
        )


@pytest.mark.parametrize("converted", [True, False])
def test_one_very_heavy_row_does_not_wreck_a_forecast(converted):
    world = World(daily=500)
    frame = world.frame().assign(n=1.0)
    clean = forecast(world, frame, weight="n").total
    recent = frame[-1500:-1000]
    frame.loc[recent.index[recent["conversion_time"].notna() == converted][0], "n"] = 1e6
    total = forecast(world, frame, weight="n").total
    assert total["clicks"] == clean["clicks"] + 1e6 - 1
    assert total["to_come"] == pytest.approx(clean["to_come"], rel=0.15)
    assert total["upper"] - total["lower"] < 3 * (clean["upper"] - clean["lower"])


@pytest.mark.parametrize("kind", ["categorical", "numeric"])
def test_many_noise_columns_do_not_drown_the_signal(kind):
    world = World(daily=150)
    random = np.random.default_rng(0)
    noise, fresh = (
        pd.DataFrame(random.integers(5, size=(n, 60))).add_prefix("x")
        for n in (len(world.day), 2000)
    )
    settings = {kind: [*world.settings.get(kind, []), *noise]}
    model = fitted(world, pd.concat([world.frame(), noise], axis=1), **settings)
    code = np.arange(len(fresh)) % len(CAMPAIGNS)
    truth = np.array(list(CAMPAIGNS.values()))[code, 0]
    cvr = model.predict(fresh.assign(campaign=np.array(list(CAMPAIGNS))[code]))
    assert np.square(cvr - truth).mean() < truth.var() / 2


def test_the_backbone_that_was_asked_for_is_the_one_stored():
    def stored(**settings):
        return fitted(World(daily=100), **settings).model_.members[-1]

    assert stored(backbone="mlp").backbone.target.endswith("MLP")
    assert stored(factor_penalty=3.0).kind == "factors"


def test_an_unused_propensity_column_is_named():
    world = World(daily=50)
    for selection, said in ("none", True), ("ips", False):
        settings = {"method": "logreg", "selection": selection, "propensity": "p"}
        notes = fitted(world, world.frame().assign(p=0.5), **settings).notes_
        assert any("propensity is not used" in note for note in notes) == said


def test_train_and_forecast_print_the_findings(tmp_path, capsys):
    World(daily=400).outage(30, 24).frame().to_csv(path := tmp_path / "log.csv", index=False)
    for command in "train", "forecast":
        log = "dataset=log", f"dataset.path={path}", "dataset.window=21d"
        main([command, "method=logreg_dfm", *log, f"hydra.run.dir={tmp_path / command}"])
        assert "A gap in conversion tracking" in capsys.readouterr().out


@pytest.mark.parametrize("left", [0.0, 0.2])
def test_one_campaigns_collapse_leaves_the_others_apart(left):
    world = World(daily=800)
    world.thin(world.of("fast") & (world.day > world.days - 18), 1 - left)
    found = bids(fitted(world))
    assert found.pop("fast") == pytest.approx(left, abs=0.08)
    assert found == pytest.approx(dict.fromkeys(found, 1), rel=0.15)


def test_a_complete_log_is_forecast_by_group():
    world = World(daily=100)
    table = forecast(world, world.frame(stale=-30), by="campaign", as_of="2026-06-01").table
    assert table["upper"].to_pylist() == table["observed"].to_pylist()
