"""Against scikit-learn, torch-rechub and pandas, on synthetic logs."""

import contextlib
import io
import pickle
import warnings
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import KBinsDiscretizer, OneHotEncoder

from benchmarks.inputs import SEVENTEEN, LogFile
from benchmarks.timing import defcvr, python, timed
from defcvr.config import presets
from defcvr.config.trainer import TrainerConfig
from defcvr.config.trial import Trial
from defcvr.data.dataset import Dataset
from defcvr.data.logs import SyntheticLogSource
from defcvr.estimators import FitContext, fit
from defcvr.metrics.scores import log_losses
from defcvr.reports.tables import ReportTable

_DIM, _HIDDEN, _BATCH = 16, [256, 128], 4096
_SCORE = """
import pickle, sys, pandas
rows = pandas.read_parquet(sys.argv[2])
rows["cvr"] = pickle.load(open(sys.argv[1], "rb")).predict_proba(rows)[:, 1]
rows.to_parquet(sys.argv[3])
"""


def training(scratch: Path) -> Iterator[ReportTable]:
    settings = {"cardinalities": SEVENTEEN, "numeric_features": 0, "delay_shape": "none"}
    data = SyntheticLogSource.of(settings | {"rows": 1_390_000}).load(0)
    yield _logistic(data)
    yield _mlp(data)


def _logistic(data: Dataset) -> ReportTable:
    """Both get the same penalty, and neither is charged for the encoding."""
    assert data.test is not None
    ours, [result] = timed(lambda: fit(presets.load("logreg"), replace(data), [Trial()]), 3)
    loss = log_losses(result.model.cvr(data.test.codes), data.test.label).mean()
    rows = [["defcvr logreg", ours, loss, None]]
    one_hot = OneHotEncoder(handle_unknown="ignore").fit(data.train.codes())
    train, test = (
        one_hot.transform(data.train.codes()),
        one_hot.transform(data.test.codes[:, : len(data.encoder.fields)]),
    )
    strength = 1 / ((result.trial.weight_decay or 0) * len(data.train))
    for name, limits in (("defaults", {}), ("converged", {"tol": 1e-6, "max_iter": 1000})):
        model = LogisticRegression(C=strength, **limits)
        with warnings.catch_warnings(action="ignore"):
            seconds, _ = timed(partial(model.fit, train, data.train.converted))
        loss = log_losses(model.predict_proba(test)[:, 1], data.test.label).mean()
        rows.append(
            [
                f"scikit-learn L-BFGS, {name} ({model.n_iter_[0]} steps)",
                seconds,
                loss,
                seconds / ours,
            ]
        )
    caption = f"Logistic regression on {len(data.train):,} synthetic rows of 17 fields"
    return ReportTable(
        ["trainer", "seconds", "test log loss", "ratio"],
        rows,
        caption,
        formats={"test log loss": ".5f"},
    )


def _mlp(data: Dataset) -> ReportTable:
    """One epoch each. torch-rechub runs with its own loader, and with ready-made batches."""
    recipe = presets.load("mlp", {"backbone.dim": _DIM, "backbone.hidden": _HIDDEN})
    one_epoch = FitContext(TrainerConfig(_BATCH, max_epochs=1))
    ours, _ = timed(lambda: fit(recipe, data, [Trial()], one_epoch))
    rows, count = [["defcvr mlp", len(data.train) / ours, None]], len(data.train)
    caption = f"An MLP of {_HIDDEN} on embeddings of {_DIM}, batch {_BATCH}"
    try:
        from torch_rechub.basic.features import SparseFeature
        from torch_rechub.models.ranking import WideDeep
        from torch_rechub.trainers import CTRTrainer
        from torch_rechub.utils.data import TorchDataset
    except ImportError:
        return ReportTable(
            ["trainer", "rows a second", "ratio"], rows, caption, "torch-rechub is not installed."
        )
    sizes = {f"f{at}": size for at, size in enumerate(data.encoder.sizes)}
    wide = [SparseFeature(f"w{name}", size, 1) for name, size in sizes.items()]
    deep = [SparseFeature(name, size, _DIM) for name, size in sizes.items()]
    columns = dict(zip(sizes, np.ascontiguousarray(data.train.codes().T, np.int64), strict=True))
    columns |= {f"w{name}": values for name, values in columns.items()}
    label = data.train.converted.astype(np.float32)
    ready = [
        (
            {k: torch.tensor(v[at : at + _BATCH]) for k, v in columns.items()},
            torch.tensor(label[at : at + _BATCH]),
        )
        for at in range(0, count - _BATCH, _BATCH)
    ]
    loader = torch.utils.data.DataLoader(TorchDataset(columns, label), _BATCH, shuffle=True)
    for name, batches in (("its own loader", loader), ("ready-made batches", ready)):
        trainer = CTRTrainer(WideDeep(wide, deep, {"dims": _HIDDEN}))
        with contextlib.redirect_stderr(io.StringIO()):
            seconds, _ = timed(partial(trainer.train_one_epoch, batches))
        rows.append([f"torch-rechub WideDeep, {name}", count / seconds, seconds / ours])
    return ReportTable(["trainer", "rows a second", "ratio"], rows, caption)


def serving(scratch: Path) -> Iterator[ReportTable]:
    """Whole processes, from start to exit."""
    small, large = (
        LogFile.write(scratch / n, r) for n, r in (("a.csv", 1_000_000), ("b.parquet", 10_000_000))
    )
    run = f"hydra.run.dir={scratch}/run"
    defcvr("train", "method=logreg", *small.arguments, run)
    clicks = pd.read_csv(small.path, nrows=200_000)
    encoding = make_column_transformer(
        (
            OneHotEncoder(min_frequency=5, handle_unknown="infrequent_if_exist"),
            small.settings["categorical"],
        ),
        (KBinsDiscretizer(16), small.settings["numeric"]),
    )
    pipeline = make_pipeline(encoding, LogisticRegression()).fit(
        clicks, clicks["bought_at"].notna()
    )
    (scratch / "pipeline").write_bytes(pickle.dumps(pipeline))
    output = scratch / "scored.parquet"
    ours = defcvr(
        "predict", f"model={scratch}/run/model", f"input={large.path}", f"output={output}"
    )
    theirs = python("-c", _SCORE, scratch / "pipeline", large.path, output)
    rows = [["predict, 10M rows of Parquet", ours.seconds, "scikit-learn pipeline", theirs.seconds]]
    run = f"hydra.run.dir={scratch}/audit"
    audit, _ = timed(lambda: defcvr("audit", *small.arguments[:-1], "dataset.cache=false", run), 5)
    read, _ = timed(lambda: python("-c", f"import pandas; pandas.read_csv('{small.path}')"), 5)
    rows.append(["audit, 1M rows of CSV", audit, "pandas.read_csv", read])
    yield ReportTable(
        ["command", "seconds", "peer", "its seconds", "peer / ours"],
        [[*row, row[3] / row[1]] for row in rows],
        "Whole processes on synthetic logs",
    )
