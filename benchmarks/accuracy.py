"""Test scores at the defaults: on Coat, on a real log, and where the truth is known."""

import warnings
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path

import lightgbm
import numpy as np

from benchmarks.inputs import repeat_purchases
from benchmarks.timing import timed
from defcvr.checks import known_truth
from defcvr.config import presets
from defcvr.config.trial import Trial
from defcvr.data.dataset import Dataset
from defcvr.data.encoder import Categorical
from defcvr.data.logs import SyntheticLogSource
from defcvr.data.ratings import CoatSource, Injection
from defcvr.data.table import Floats
from defcvr.estimators import fit
from defcvr.experiments.evaluation import fit_one
from defcvr.metrics.scores import log_losses, pooled_scores
from defcvr.reports.tables import ReportTable

_CUTOFFS = ("2017-10-01", "2017-08-15", "2017-09-07", "2017-10-18")
_PRECISIONS = (1, 3, 10, 30, 100)
_TREES = {"num_leaves": (7, 31, 127), "min_data_in_leaf": (50, 500), "cat_smooth": (10, 100)}


def coat(scratch: Path) -> Iterator[ReportTable]:
    study = presets.read("study", "table1")["study"]
    usual, fifth = CoatSource(), CoatSource(delay=Injection(mislabel_ratio=0.2))
    runs = {name: (name, usual) for name in study["methods"]}
    runs["auto"] = "auto", fifth
    runs["auto, no side features"] = "auto", replace(fifth, side_features=False)
    keys = [f"test/{k}" for k in ("auc", "ndcg@10", "recall@10", "log_loss", "calibration_ratio")]
    keys.append("train/mislabel_ratio")
    rows = []
    for label, (name, source) in runs.items():
        found = []
        for seed in range(10):
            config = presets.compose(name) | {"seed": seed, "metrics": {"empty_users": "paper"}}
            found.append(fit_one(source, config).record.metrics)
        published = study["published"]["coat"].get(name, {}).get("test/auc")
        rows.append([label, published, *(np.mean([one[key] for one in found]) for key in keys)])
    columns = [
        "method",
        "published AUC",
        "AUC",
        "NDCG@10",
        "Recall@10",
        "log loss",
        "predicted / actual",
        "mislabelled",
    ]
    yield ReportTable(
        columns,
        rows,
        "Coat at the defaults, mean of 10 seeds",
        formats=dict.fromkeys(columns, ".3f"),
    )


def purchases(scratch: Path) -> Iterator[ReportTable]:
    source = repeat_purchases().replace(test_period="14d")
    cells: dict[str, list[object]] = {}
    for cutoff in _CUTOFFS:
        data = source.replace(as_of=cutoff).load(0)
        assert data.test is not None
        runs = {
            name: partial(_ours, name, data)
            for name in ("auto", "logreg", "logreg_dfm", "logreg_fsiw")
        }
        for rows, mature in (("delay ignored", False), ("mature rows", True)):
            runs[f"tuned logreg, {rows}"] = partial(
                _ours, "mature" if mature else "logreg", data, _PRECISIONS
            )
            runs[f"tuned LightGBM, {rows}"] = partial(_boosted, data, mature)
        for name, run in runs.items():
            seconds, cvr = timed(run)
            scores = pooled_scores(cvr, data.test.label, None, 10)
            cell = f"{scores['log_loss']:.4f} ({scores['calibration_ratio']:.2f})"
            cells.setdefault(name, [name, seconds]).append(cell)
    yield ReportTable(
        ["method", "seconds", *_CUTOFFS],
        list(cells.values()),
        "Repeat purchases: log loss (predicted / actual) on the 14 days after each cut-off",
        "Seconds are for the first cut-off, tuning included. Data: The Complete Journey (84.51).",
    )


def _ours(name: str, data: Dataset, precisions: tuple[float, ...] = ()) -> Floats:
    assert data.test is not None
    trials = [
        Trial(lr=lr, weight_decay=p / len(data.train)) for p in precisions for lr in (0.02, 0.05)
    ]
    best = min(fit(presets.load(name), data, trials or [Trial()]), key=lambda one: one.score)
    return best.model.cvr(data.test.codes)


def _boosted(data: Dataset, mature: bool) -> Floats:
    """The best of 12 settings, each stopped early, by log loss on the validation rows."""
    assert data.test is not None
    train, validation = (
        table.take(np.flatnonzero(table.elapsed >= data.clock.maturity * mature))
        for table in (data.train, data.validation)
    )
    text = [at for at, field in enumerate(data.encoder.inputs) if isinstance(field, Categorical)]
    models = []
    for values in product(*_TREES.values()):
        settings = dict(zip(_TREES, values, strict=True)) | {
            "objective": "binary",
            "learning_rate": 0.05,
            "verbose": -1,
        }
        rows, held = (
            lightgbm.Dataset(t.codes(), t.converted, categorical_feature=text)
            for t in (train, validation)
        )
        with warnings.catch_warnings(action="ignore"):
            stop = lightgbm.early_stopping(30, verbose=False)
            models.append(lightgbm.train(settings, rows, 1000, [held], callbacks=[stop]))
    best = min(
        models, key=lambda m: log_losses(m.predict(validation.codes()), validation.converted).mean()
    )
    return np.asarray(best.predict(data.test.codes[:, : len(data.encoder.fields)]))


def truth(scratch: Path) -> Iterator[ReportTable]:
    columns = ["data", "method", "predicted / true", "RMSE"]
    ratings = {
        "mf": ("mf", {}),
        "dfm_exp": ("dfm_exp", {}),
        "ips, true propensities": ("ips", {"selection.propensity": "given"}),
        **{name: (name, {}) for name in ("ipsdef", "drjldef", "auto")},
    }
    rows = []
    for label, (name, overrides) in ratings.items():
        verdict = known_truth(name, overrides=overrides, seeds=3)
        rows.append(
            ["ratings, selection by outcome, 40% mislabelled", label, verdict.ratio, verdict.rmse]
        )
    logs = {
        "exponential delays": ({"mean_delay": 9}, ("logreg", "logreg_dfm", "logreg_fsiw", "auto")),
        "two peaks": ({"delay_shape": "two_peaks", "mean_delay": 12}, ("logreg_dfm", "auto")),
        "weekly cycle": (
            {"delay_shape": "weekly", "mean_delay": 8, "days": 10, "window": "7d"},
            ("logreg_dfm", "auto"),
        ),
        "no delay": ({"delay_shape": "none"}, ("logreg", "auto")),
    }
    for label, (settings, names) in logs.items():
        sources = [
            SyntheticLogSource.of(settings | {"rows": 300_000, "world": w}) for w in (11, 12, 13)
        ]
        for name in names:
            verdicts = [known_truth(name, source, seeds=1) for source in sources]
            rows.append([f"log, {label}", name, *np.mean([[v.ratio, v.rmse] for v in verdicts], 0)])
    formats = {"predicted / true": ".3f", "RMSE": ".4f"}
    yield ReportTable(
        columns, rows, "Synthetic data whose CVR is known, mean of three draws", formats=formats
    )
