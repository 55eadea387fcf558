import math

import pytest

from defcvr.reports.summary import summarise_sweep


def row(text, method="mf"):
    return next(line.split() for line in text.splitlines() if line.startswith(f"{method} "))


def test_best_settings_go_by_mean_validation_score(trial):
    scores = {0.01: [0.1, 0.9], 0.03: [0.4, 0.5], 0.1: [0.6, 0.6]}
    text = summarise_sweep(
        [
            trial("mf", seed, val, auc=lr, lr=lr, dim=8)
            for lr, values in scores.items()
            for seed, val in enumerate(values)
        ]
    )
    assert row(text, "method") == ["method", "lr", "seeds", "val/log_loss", "test/auc"]
    assert row(text)[:6] == ["mf", "0.03", "2", "0.4500", "±", "0.0500"]
    assert "edge" not in text


@pytest.mark.parametrize(
    ("grid", "best", "remark"),
    [
        ([1e-4, 1e-3, 1e-2], 1e-2, "decay=0.01 is the highest"),
        ([1e-4, 1e-3, 1e-2], 1e-4, "decay=0.0001 is the lowest"),
        ([0, 1e-3, 1e-2], 0, None),
        (["a", "b"], "b", None),
        ([False, True], True, None),
    ],
)
def test_an_edge_is_reported_if_the_grid_could_go_on(trial, grid, best, remark):
    text = summarise_sweep([trial(val=float(value != best), decay=value) for value in grid])
    assert remark in text if remark else "edge" not in text


@pytest.mark.parametrize("failure", [{"fields": {"error": "Diverged."}}, {"val": math.nan}])
def test_settings_do_not_win_by_failing_on_the_hard_seed(trial, failure):
    records = [trial(seed=0, val=0.3, lr=1), trial(seed=1, val=0.9, lr=1)]
    records += [trial(seed=0, val=0.2, lr=2), trial(seed=1, lr=2, **failure)]
    text = summarise_sweep(records)
    assert row(text)[1] == "1"
    assert "1 of 4 jobs failed. The first (method=mf, seed=1, lr=2)" in text


def test_protocols_get_a_block_each(trial):
    text = summarise_sweep(
        [trial(fields={"protocol": {"name": name, "k": 5}}) for name in ("coat", "yahoo")]
    )
    assert "(name=coat)" in text
    assert "(name=yahoo)" in text


def test_sweeps_without_usable_scores_say_so(trial):
    assert "1 of 1 jobs failed" in summarise_sweep([trial(fields={"error": "Refused."})])
    unscored = [trial(val=None, auc=0.6, lr=lr) for lr in (1, 2)]
    assert summarise_sweep(unscored) == "mf: there is no val/log_loss to choose settings by."
    assert row(summarise_sweep(unscored[:1])) == ["mf", "1", "0.6000"]
