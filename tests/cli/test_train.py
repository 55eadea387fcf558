import os
import subprocess
import sys
from pathlib import Path

import hydra
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sklearn.metrics import log_loss

from cli.commands import PROGRAM, ROOT, SMALL, cvr, metrics, run
from defcvr.cli import configs
from defcvr.cli.arguments import for_hydra
from defcvr.config import presets
from defcvr.data.logs import SyntheticLogSource
from defcvr.experiments.experiment import Experiment
from defcvr.serving import storage

RUN_FOLDER = {
    ".defcvr",
    ".hydra",
    "job.json",
    "metrics.csv",
    "metrics.json",
    "model",
    "predictions.parquet",
    "records.json",
}


def test_a_run_writes_its_folder_and_prints_its_scores(capsys):
    run("train", "method=ipsdef", *SMALL, "hydra.run.dir=run")
    assert set(os.listdir("run")) == RUN_FOLDER
    rows, scores = pq.read_table("run/predictions.parquet"), metrics("run")
    assert rows.column_names == ["user", "item", "label", "cvr"]
    assert scores["test/log_loss"] == pytest.approx(log_loss(rows["label"], rows["cvr"]))
    assert {"test/ndcg@10", "test/true_rmse", "train/mislabel_ratio", "time/fit_s"} < set(scores)
    assert "test/auc" in capsys.readouterr().out
    model = storage.load(Path("run/model"))
    named = pa.table({name: rows[name].cast("string") for name in ("user", "item")})
    np.testing.assert_array_equal(model.cvr(model.encoder.encode(named)), cvr("run"))


@pytest.mark.parametrize(
    ("method", "overrides"),
    [
        *((name, {}) for name in presets.options("method")),
        ("ipsdef", {"backbone": "fm", "backbone.dim": 3, "lr": 0.2, "trainer.patience": 1}),
        ("auto", {"delay": "weibull", "selection": "snips"}),
    ],
)
def test_presets_compose_as_hydra_composes_them(method, overrides):
    configs.register_schemas()
    line = [f"{key}={value}" for key, value in ({"method": method} | overrides).items()]
    with hydra.initialize_config_dir(str(presets.CONF), version_base="1.3"):
        config = hydra.compose("train", line, return_hydra_config=True)
    job = configs.CommandConfig(config).job(Path(), None)
    ours = presets.compose(method, overrides)
    assert Experiment.of(job.experiment.source, ours) == job.experiment
    assert presets.trial_of(ours) == job.trial


@pytest.mark.parametrize("flags", [[], ["-m"]])
def test_paths_and_columns_may_hold_any_character(flags):
    names = {"clicked_at": "clic (été)", "bought_at": "a=b, [c]", "campaign": "l'été [1]"}
    frame = SyntheticLogSource(rows=1500).frame().to_pandas()
    path, folder = Path("mes données [2024]/a=b, c.csv"), "sortie (1), é=[x]"
    path.parent.mkdir()
    frame.rename(columns=names | {"site": "x, y", "price": "007"}).to_csv(path, index=False)
    conversion = f"'{names['bought_at']}'" if flags else names["bought_at"]
    run(
        "train",
        "method=logreg",
        "dataset=log",
        f"dataset.path={path}",
        f"dataset.click_time={names['clicked_at']}",
        *flags,
        f"dataset.conversion_time={conversion}",
        "dataset.categorical=[l'été [1],'x, y']",
        "dataset.numeric=[007]",
        "dataset.where.device=device_1",
        f"hydra.run.dir={folder}",
    )
    model = storage.load(Path(folder, "0" if flags else ""))
    assert [field.name for field in model.encoder.inputs] == ["l'été [1]", "x, y", "007"]


def test_preparing_arguments_twice_changes_nothing_more():
    line = ["grid=quick", "dataset.path=a b\\", "-m", "lr=1", "dataset.numeric=[a b],[c]"]
    once = for_hydra("train", line)
    assert once[:2] == ["--multirun", "weight_decay=1e-05,0.0001,0.001"]
    assert for_hydra("train", once) == once


DDP = ["method=drjldef", "dataset.users=400", "dataset.rows=12000", "trainer.checkpoint_seconds=0"]


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
@pytest.mark.parametrize("program", [[*PROGRAM, "train"], [sys.executable, "-m", "src.run"]])
def test_two_processes_match_one_and_write_one_set_of_outputs(program, tmp_path):
    run("train", *DDP, "hydra.run.dir=one")
    done = subprocess.run(
        [*program, *DDP, "trainer=ddp", f"hydra.run.dir={tmp_path / 'two ranks'}"],
        cwd=ROOT if "-m" in program else tmp_path,
        env=os.environ | {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Written to") == done.stdout.count("training ratings") == 1
    assert set(os.listdir()) == {"one", "two ranks"}
    assert set(os.listdir("two ranks")) == RUN_FOLDER
    one, two = (metrics(folder)["test/log_loss"] for folder in ("one", "two ranks"))
    assert two == pytest.approx(one, rel=0.005)
    assert two != one
