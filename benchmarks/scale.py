"""Time and memory at Criteo's size, and training on two processes."""

import shutil
from collections.abc import Iterator
from pathlib import Path

from benchmarks.timing import defcvr, metrics
from defcvr.data.logs import SyntheticLogSource
from defcvr.reports.tables import ReportTable
from defcvr.system.files import cache_folder


def scale(scratch: Path) -> Iterator[ReportTable]:
    costs: dict[str, list[float]] = {}
    for rows in (1_600_000, 16_000_000):
        path = scratch / "data.txt"
        SyntheticLogSource(rows=rows, days=60).write(path, "criteo")
        data = "dataset=criteo", f"dataset.path={path}", "dataset.as_of=59d"
        lines = {
            "train logreg_fsiw": ["train", "method=logreg_fsiw", *data],
            "train auto": ["train", *data],
            "predict with auto": [
                "predict",
                f"model={scratch}/run/model",
                f"input={path}",
                f"output={scratch}/scored.parquet",
            ],
        }
        for name, line in lines.items():
            shutil.rmtree(cache_folder(), ignore_errors=True)
            cost = defcvr(*line, f"hydra.run.dir={scratch}/run")
            costs.setdefault(name, []).extend([cost.seconds, cost.gigabytes])
    yield ReportTable(
        ["command", "1.6M rows, s", "its GB", "16M rows, s", "GB", "time ratio"],
        [[name, *figures, figures[2] / figures[0]] for name, figures in costs.items()],
        "Whole commands on a synthetic log in Criteo's format, with an empty cache",
    )
    size = {
        "users": 1_000_000,
        "items": 100_000,
        "rows": 10_000_000,
        "test_users": 100_000,
        "test_items": 10,
    }
    cost = defcvr(
        "method=drjldef",
        *(f"dataset.{k}={v}" for k, v in size.items()),
        f"hydra.run.dir={scratch}/run",
    )
    found = metrics(scratch / "run")
    yield ReportTable(
        ["seconds", "GB", "test AUC", "predicted / true"],
        [[cost.seconds, cost.gigabytes, found["test/auc"], found["test/true_ratio"]]],
        "drjldef on synthetic ratings of 1M users, 100,000 items and 10M rows",
    )


def processes(scratch: Path) -> Iterator[ReportTable]:
    rows = []
    for data, name in (
        ("synthetic", "drjldef"),
        ("synthetic_log", "logreg_fsiw"),
        ("synthetic_log", "auto lr=0.04"),  # Otherwise one process would take Newton steps.
    ):
        losses = []
        for trainer in ("cpu", "ddp"):
            settings = f"dataset={data}", "dataset.rows=200000" if "log" in data else "seed=0"
            method = f"method={name}".split()
            defcvr(*method, *settings, f"trainer={trainer}", f"hydra.run.dir={scratch}/run")
            losses.append(metrics(scratch / "run")["test/log_loss"])
        rows.append([name, *losses, losses[1] / losses[0] - 1])
    formats = {"one process": ".5f", "two": ".5f", "difference": ".3%"}
    yield ReportTable(
        ["method", *formats], rows, "Test log loss under DDP, on synthetic data", formats=formats
    )
