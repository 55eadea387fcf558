"""What Windows forbids or does otherwise, as far as Linux can imitate it."""

import mmap
import os
from pathlib import Path, PureWindowsPath

import pytest

from cli.commands import SMALL, error, metrics, run
from defcvr.data.io.stores import fixed_part
from defcvr.data.io.urls import is_url
from defcvr.data.pipeline.cache import cached
from defcvr.errors import DefcvrError
from defcvr.experiments import fork_server, workers
from defcvr.system.folders import replacing
from user_samples import arguments, exported


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DEFCVR_CACHE", str(tmp_path / "cache"))


def entries():
    return {*os.listdir("cache/logs")} - {"locks"}


def test_the_rules_keep_a_mapped_file_and_its_folder(windows_rules):
    Path("folder").mkdir()
    Path("folder/file").write_text("text")
    with open("folder/file", "rb") as file:
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    for change in (Path("folder/file").unlink, lambda: Path("folder").rename("other")):
        with pytest.raises(PermissionError):
            change()
    mapped.close()
    Path("folder").rename("other")


def test_a_log_is_cached_trained_on_twice_and_scored(windows_rules):
    exported(rows=1500).to_csv("log.csv", index=False)
    settings = ["method=logreg_dfm", "trainer.max_epochs=2", "trainer.checkpoint_seconds=0"]
    for _ in range(2):
        run("train", *arguments("log.csv"), *settings, "hydra.run.dir=run")
        run("predict", "model=run/model", "input=log.csv", "output=scored.csv")
    assert len(entries()) == 2
    assert not Path("run/.checkpoints").exists()


def test_an_entry_in_use_stays_whole_and_is_evicted_later(windows_rules, monkeypatch):
    def stored(name):
        return cached((name,), lambda entry: entry.put_json("name", name))

    monkeypatch.setenv("DEFCVR_CACHE_GB", "0")
    first = stored("first")
    stored("second")
    assert len(entries()) == 2
    assert cached(("first",), pytest.fail).json("name") == first.json("name") == "first"
    del first
    stored("third")
    assert len(entries()) == 1


def test_an_interrupted_entry_that_is_still_mapped_blocks_no_second_try(windows_rules):
    def interrupted(entry):
        entry.put_json("value", 1)
        held.append(entry.array("value", "u1"))  # As a notebook holds the last traceback.
        raise KeyboardInterrupt

    held = []
    with pytest.raises(KeyboardInterrupt):
        cached(("key",), interrupted)
    assert cached(("key",), lambda entry: entry.put_json("value", 2)).json("value") == 2


def test_results_stay_whole_while_one_is_open_in_another_program(windows_rules):
    def write(*names):
        with replacing("out", "audit") as staged:
            for name in names:
                (staged / name).write_text(" ".join(names))

    write("a", "b", "c")
    with open("out/b"):
        for names in ("ab", "a"):
            with pytest.raises(DefcvrError, match="b is open in another program"):
                write(*names)
    assert [Path("out", name).read_text() for name in "abc"] == ["a b c"] * 3


def test_paths_with_a_drive_and_backslashes_pass_through_hydra(posix_files):
    """Here they are odd names of files in the working folder."""
    log, folder = r"C:\new logs\t (1).csv", "D:\\runs\\"
    exported(rows=1500).to_csv(log, index=False)
    run("train", *arguments(log), "method=counting", f"hydra.run.dir={folder}")
    assert metrics(folder)
    assert r"C:\no.csv" in error("audit", *arguments(r"C:\no.csv"))


def test_a_drive_is_no_scheme_and_a_long_paths_prefix_no_wildcard():
    assert not any(map(is_url, ["C://logs/a.csv", r"C:\logs", r"\\server\share\a.csv"]))
    assert str(fixed_part(PureWindowsPath(r"\\?\C:\logs\*\a.csv"))) == r"\\?\C:\logs"


def test_a_sweep_runs_on_spawned_workers(monkeypatch):
    """As on macOS too."""
    monkeypatch.setattr(workers, "FORKING", False)
    monkeypatch.setattr(fork_server, "FORKING", False)
    line = ["method=counting", "seed=0,1", "hydra.launcher.workers=1", "hydra.sweep.dir=sweep"]
    run("train", "-m", *SMALL, *line)
    assert metrics("sweep/0") != metrics("sweep/1")
