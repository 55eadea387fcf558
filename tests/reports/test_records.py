import json
import math
import subprocess
import sys

import numpy as np
import pytest

from defcvr.data.curve import DelayCurve
from defcvr.data.table import Clock
from defcvr.errors import DefcvrError
from defcvr.reports.records import (
    Interval,
    Study,
    read_records,
    read_study,
    write_records,
    write_study,
)


def test_records_return_from_strict_json(tmp_path, trial):
    fields = {"protocol": {"window": math.inf, "as_of": None}, "reliability": [(0.1, 0.2)]}
    records = [trial(val=np.float32(0.5), lr=0.1, fields=fields), trial(fields={"error": "Bad."})]
    write_records(tmp_path, records)
    assert read_records(tmp_path) == records
    json.loads((tmp_path / "records.json").read_text(), parse_constant=pytest.fail)


def test_folders_are_read_in_job_order_without_hidden_ones(tmp_path, trial):
    for seed, name in [(10, "10"), (2, "2"), (11, "stacks/a"), (99, ".partial-7-3")]:
        write_records(tmp_path / name, [trial(seed=seed)])
    assert [record.seed for record in read_records(tmp_path)] == [2, 10, 11]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"format": 1, "rec', "damaged"),
        ("[]", "damaged"),
        ('{"format": 1, "records": [{"reliability": []}]}', "damaged"),
        ('{"format": 99}', "has format 99"),
    ],
)
def test_an_unreadable_file_is_named(tmp_path, content, message):
    (tmp_path / "records.json").write_text(content)
    with pytest.raises(DefcvrError, match=rf"records\.json.* {message}"):
        read_records(tmp_path)


def test_a_study_returns_as_it_was_written(tmp_path):
    assert read_study(tmp_path) is None
    study = Study(
        published={"mf": {"test/auc": 0.652}},
        intervals=[Interval("mf", {"day": 1}, "test/auc", 0.6, 0.5, 0.7)],
        curve=DelayCurve(Clock(), (0.0, 1.0), (0.0, 1.0), 1.0),
    )
    write_study(tmp_path, study)
    assert read_study(tmp_path) == study


def test_a_study_cannot_select_by_test_scores():
    with pytest.raises(DefcvrError, match="not a validation metric"):
        Study(select="test/auc")


def test_imports_stay_light():
    code = """
import sys
from defcvr.reports import dashboard, records, summary, tracking
summary.summarise_sweep([records.Record("mf", 0, {}, {}, {"val/log_loss": 0.5})])
assert not {"matplotlib", "polars", "scipy", "wandb"} & set(sys.modules)
import defcvr.reports.report
assert not {"matplotlib.pyplot", "scipy.stats", "torch", "hydra", "pandas"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_only_a_report_loads_polars():
    code = """
import sys
import defcvr.analyses.audit, defcvr.cli.main, defcvr.cli.commands, defcvr.serving.predict
assert "polars" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)
