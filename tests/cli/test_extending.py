"""A user's own parts, in a folder of their own."""

from pathlib import Path

import numpy as np
import pytest

from cli.commands import ROOT, SMALL, cvr, error, metrics, results, run
from defcvr.checks import known_truth
from defcvr.data.logs import SyntheticLogSource

EXAMPLE = ROOT / "examples" / "own_method"
PARTS = """
from defcvr.backbones import Backbone
from defcvr.delays import Delay
from defcvr.selection import Selection


class Scaled(Backbone):
    def __init__(self, setup, *, start: float):
        super().__init__(setup)
        self.start, self.scale = start, setup.parameter()

    def forward(self, codes):
        return self.additive(codes) * (self.start + self.scale)


class Brier(Delay):
    corrects = False

    def loss(self, logit, batch):
        return (logit.sigmoid() - batch.converted.float()).square()


class Doubled(Selection):
    def risk(self, scored):
        return 2 * scored.batch.mean(scored.loss)
"""


def test_the_documented_example_works_in_train_sweeps_and_compare():
    own = ["--config-dir", EXAMPLE, *SMALL]
    run("train", *own, "method=ips_two_waits", "lr=0.05", "hydra.run.dir=solo")
    run("train", "method=ips_two_waits", "lr=0.1,0.05", *own, "-m", "hydra.sweep.dir=sweep")
    np.testing.assert_allclose(cvr("sweep/1"), cvr("solo"), atol=1e-5)
    run("compare", *own, "study.methods=[ips_two_waits]", "study.seeds=1", "hydra.run.dir=study")
    assert results("study")[0]["method"] == "ips_two_waits"


def test_the_docs_show_the_example_as_it_is():
    texts = [file.read_text() for file in EXAMPLE.rglob("*") if file.suffix in (".py", ".yaml")]
    assert len(texts) == 3
    assert all(text in (ROOT / "docs" / "extending.md").read_text() for text in texts)
    assert "".join(texts).count("\n") < 40


def test_an_own_backbone_loss_and_risk_train_and_the_check_finds_the_loss_biased():
    files = {
        "my_parts.py": PARTS,
        "backbone/scaled.yaml": "_target_: my_parts.Scaled\nstart: 1",
        "delay/brier.yaml": "_target_: my_parts.Brier",
        "selection/doubled.yaml": "_target_: my_parts.Doubled",
    }
    for name, text in files.items():
        Path("own", name).parent.mkdir(parents=True, exist_ok=True)
        Path("own", name).write_text(text)
    parts = {"backbone": "scaled", "delay": "brier", "selection": "doubled"}
    line = [f"{group}={name}" for group, name in parts.items()]
    run("train", "-m", "--config-dir=own", "method=mf", *line, *SMALL, "hydra.sweep.dir=sweep")
    assert metrics("sweep/0")["test/auc"] > 0.55
    log = SyntheticLogSource(rows=20_000, mean_delay=20)
    verdict = known_truth("mf", log, overrides=parts, config_dir="own", seeds=2)
    assert verdict.ratio < 0.9
    assert str(verdict).startswith("mf is biased by more than 3%: it predicts 0.")


@pytest.mark.parametrize(
    ("file", "line"),
    [
        ("backbone/mf", "train method=ips"),
        ("grid/quick", "train method=ips grid=quick"),
        ("method/ips", "compare study.methods=[ips]"),
    ],
)
def test_a_file_that_a_built_in_one_would_hide_is_refused(file, line):
    Path("own", file).parent.mkdir(parents=True)
    Path("own", f"{file}.yaml").write_text("lr: [0.5]")
    assert f"{file}.yaml has the name of a built-in" in error(*line.split(), "--config-dir=own")


def test_an_own_estimator_trains_and_its_model_predicts():
    own = "--config-dir", ROOT / "examples" / "own_estimator"
    run("train", *own, "method=base_rate", "dataset=synthetic_log", "hydra.run.dir=run")
    assert metrics("run")["test/true_ratio"] == pytest.approx(1, abs=0.04)
    run("predict", "model=run", "input=run/predictions.parquet", "output=predictions.parquet")
    np.testing.assert_allclose(cvr("."), cvr("run"))
