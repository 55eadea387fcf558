"""Nothing here reaches the service: runs are offline, and are read back from their files."""

import json
import math
import struct
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from defcvr.errors import DefcvrError
from defcvr.reports.dashboard import dashboard, save_dashboard
from defcvr.reports.records import Study, write_records, write_study
from defcvr.reports.report import build_report
from defcvr.reports.tracking import WandbSettings, check, finish_job, log_study, start_job

OFFLINE = WandbSettings(project="shop", mode="offline", tags=["coat"])
BLOCK, HEADER = 32768, 7


@pytest.fixture(autouse=True, scope="module")
def wandb(tmp_path_factory):
    """The library, cut off from the developer's own login and folders."""
    home = tmp_path_factory.mktemp("wandb")
    with pytest.MonkeyPatch.context() as patch:
        for name in ("API_KEY", "IDENTITY_TOKEN_FILE", "MODE", "ENTITY"):
            patch.delenv(f"WANDB_{name}", raising=False)
        for name in ("DIR", "CONFIG_DIR", "CACHE_DIR", "DATA_DIR"):
            patch.setenv(f"WANDB_{name}", str(home))
        patch.setenv("NETRC", str(home / "netrc"))
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        import wandb

        wandb.teardown()
        yield wandb
        wandb.teardown()


def read_run(folder):
    """The records of the one run in `folder`, by kind. The file is in LevelDB's log format."""
    from wandb.proto.wandb_internal_pb2 import Record

    [path] = folder.glob("wandb/offline-run-*/*.wandb")
    data, at, pending, kinds = path.read_bytes(), HEADER, b"", {}
    while at + HEADER <= len(data):
        if BLOCK - at % BLOCK < HEADER:
            at += BLOCK - at % BLOCK
            continue
        _, size, part = struct.unpack_from("<IHB", data, at)
        pending += data[at + HEADER : at + HEADER + size]
        at += HEADER + size
        if part in (1, 4):  # A whole record, or the last part of one.
            record, pending = Record.FromString(pending), b""
            kind = record.WhichOneof("record_type")
            kinds.setdefault(kind, []).append(getattr(record, kind))
    return kinds


def values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def log_job(settings, folder, record, config, curves, group=None):
    run = start_job(settings, folder, record, config, group)
    for row in curves:
        run.log(dict(row))
    finish_job(run, record)


def test_a_job_is_a_run_with_config_curves_and_summary(tmp_path, trial):
    record = trial("ips", 3, 0.4, 0.7, lr=0.03, **{"backbone.dim": 8})
    config = {"method": {"name": "ips"}, "dataset": {"window": math.inf, "fields": ["a"]}}
    curves = [{"epoch": 0, "val/log_loss": 0.4}, {"epoch": 1, "val/log_loss": 0.6}]
    log_job(OFFLINE, tmp_path / "7", record, config, curves, "sweep-1")

    found = read_run(tmp_path / "7")
    run = found["run"][0]
    assert (run.project, run.run_group, list(run.tags)) == ("shop", "sweep-1", ["coat"])
    assert run.display_name == "ips-seed3-7"
    expected = {"method": "ips", "seed": 3, "lr": 0.03, "backbone/dim": 8, "dataset/name": "toy"}
    expected |= {"method/name": "ips", "dataset/window": "inf", "dataset/fields": "['a']"}
    assert expected.items() <= values(run.config.update).items()
    history = [values(row.item) for row in found["history"]]
    assert [{key: row[key] for key in curves[0]} for row in history] == curves
    summary = values(item for change in found["summary"] for item in change.update)
    assert record.metrics.items() <= summary.items()
    assert found["exit"][0].exit_code == 0
    assert "stats" not in found


def test_jobs_get_runs_of_their_own_and_a_failure_is_marked(tmp_path, trial):
    records = [trial(), trial(fields={"error": "Diverged."}), trial()]
    with ThreadPoolExecutor(3) as pool:
        list(
            pool.map(lambda at: log_job(OFFLINE, tmp_path / str(at), records[at], {}, []), range(3))
        )
    runs = [read_run(tmp_path / str(at)) for at in range(3)]
    assert len({found["run"][0].run_id for found in runs}) == 3
    assert [found["exit"][0].exit_code for found in runs] == [0, 1, 0]


def test_a_study_logs_its_tables_and_figures(tmp_path, trial):
    write_records(tmp_path, [trial(seed=0, auc=0.6), trial(seed=1, auc=0.8)])
    write_study(tmp_path, Study(name="table1"))
    log_study(OFFLINE, build_report(tmp_path), tmp_path)

    found = read_run(tmp_path)
    assert (found["run"][0].job_type, found["run"][0].run_group) == ("study", tmp_path.name)
    logged = values(found["history"][0].item)
    [files] = tmp_path.glob("wandb/offline-run-*/files")
    table = json.loads((files / logged["study/table.path"]).read_text())
    assert table == {"columns": ["Method", "AUC"], "data": [["mf", "0.700 ± 0.100"]]}
    assert logged["study/results.nrows"] == 2
    assert (files / logged["study/scores.path"]).read_bytes().startswith(b"\x89PNG")


def test_online_without_a_login_fails_at_once():
    with pytest.raises(DefcvrError, match=r"wandb login.*logger\.mode=offline"):
        check(WandbSettings())


def test_the_environment_can_forbid_uploads(tmp_path, trial, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    log_job(WandbSettings(), tmp_path, trial(), {}, [])
    assert read_run(tmp_path)["run"][0].project == "defcvr"


@pytest.mark.parametrize(
    ("given", "message"),
    [({"mode": "on"}, "logger.mode"), ({"project": "a/b"}, "a/b"), ({"tags": [""]}, "logger.tags")],
)
def test_bad_settings_fail_before_training(given, message):
    with pytest.raises(DefcvrError, match=message):
        check(WandbSettings(**{"mode": "offline"} | given))


@pytest.fixture
def workspace_type(monkeypatch):
    workspace = pytest.importorskip("wandb_workspaces.workspaces").Workspace
    monkeypatch.setattr(workspace, "save", lambda self: pytest.fail("It would have been saved."))
    return workspace


def test_the_dashboard_refers_to_the_logged_keys(workspace_type):
    spec = dashboard("shop", "team")._to_model().model_dump_json(by_alias=True)
    for key in ("config:lr.value", "config:method.value", "summary:val/log_loss", "study/table"):
        assert key in spec


def test_the_dashboard_needs_a_login(workspace_type):
    with pytest.raises(DefcvrError, match="not logged in"):
        save_dashboard("shop", "team")


def test_saving_the_dashboard(workspace_type, wandb, monkeypatch):
    def refuse(self):
        raise ConnectionError("no route")

    monkeypatch.setattr(wandb, "login", lambda **options: True)
    monkeypatch.setattr(
        workspace_type, "url", property(lambda self: f"{self.entity}/{self.project}")
    )
    monkeypatch.setattr(workspace_type, "save", lambda self: self)
    assert save_dashboard("shop", "team") == "team/shop"
    monkeypatch.setattr(workspace_type, "save", refuse)
    with pytest.raises(DefcvrError, match="not saved: no route"):
        save_dashboard("shop", "team")


def test_the_dashboard_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb_workspaces.workspaces", None)
    with pytest.raises(DefcvrError, match=r"defcvr\[dashboard\]"):
        save_dashboard("shop", "team")
