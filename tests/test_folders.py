"""A command replaces only what it made, and all of it or none."""

import os
import shutil
import signal
from pathlib import Path

import pytest

import defcvr
from defcvr.errors import DefcvrError
from defcvr.system import files
from defcvr.system.folders import OutputFolder, replacing
from user_samples import COLUMNS, exported, fitted


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(folder, texts, command="audit", inputs=()):
    with replacing(folder, command, inputs) as staged:
        files.write_texts(staged, texts)


def texts(folder):
    found = (p for p in Path(folder).rglob("*") if p.is_file() and ".defcvr" not in p.parts)
    return {path.relative_to(folder).as_posix(): path.read_text() for path in found}


def test_a_rerun_replaces_its_own_files_and_leaves_the_rest_even_in_a_copy():
    write("first", {"a": "1", "sub/b": "1", "gone/c": "1", "edited": "1"})
    shutil.copytree("first", "out", copy_function=shutil.copyfile)
    files.write_texts(Path("out"), {"sub/mine": "mine", "edited": "mine"})
    write("out", {"other": "1"}, "report")
    write("out", {"a": "2", "sub/b": "2"})
    assert texts("out") == {
        "a": "2",
        "sub/b": "2",
        "sub/mine": "mine",
        "edited": "mine",
        "other": "1",
    }
    assert not Path("out/gone").exists()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("mine", "mine would be replaced"),
        ("edited", "changed since"),
        ("link", "link would be replaced"),
        ("folder", "folder would be replaced"),
        ("mine/below", "mine is in the way"),
        ("other", "results of `defcvr forecast`"),
        ("input", "is an input"),
    ],
)
def test_a_clash_is_refused_early_or_late_and_changes_nothing(name, message):
    write("out", {"a": "1", "edited": "1", "input": "1"})
    write("out", {"other": "1"}, "forecast")
    files.write_texts(Path("out"), {"mine": "mine", "edited": "2", "folder/mine": "mine"})
    Path("out/link").symlink_to("mine")
    Path("alias").symlink_to("out/input")
    before, inputs = texts("out"), [Path("alias")]
    with pytest.raises(DefcvrError, match=message), OutputFolder("out", "audit", [name], inputs):
        pytest.fail("The work began.")
    with pytest.raises(DefcvrError, match=message):
        write("out", {"a": "2", name: "2"}, inputs=inputs)
    assert texts("out") == before


def test_a_refused_first_run_leaves_no_trace():
    Path("a").write_text("mine")
    with pytest.raises(DefcvrError):
        write(".", {"a": "1"})
    assert os.listdir() == ["a"]


def test_a_disk_that_fills_leaves_the_earlier_files(monkeypatch):
    def move(source, target):
        if source.name == "b":
            raise OSError("No space left on device")
        source.rename(target)

    write("out", {"a": "1", "b": "1", "c": "1"})
    monkeypatch.setattr(shutil, "move", move)
    with pytest.raises(OSError, match="No space"):
        write("out", {"a": "2", "b": "2", "c": "2"})
    assert texts("out") == {"a": "1", "b": "1", "c": "1"}


def test_ctrl_c_waits_until_all_files_are_in_place(monkeypatch):
    def unlink(path, **settings):
        signal.raise_signal(signal.SIGINT)
        os.unlink(path)

    write("out", {"a": "1", "b": "1"})
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(Path, "unlink", unlink)
        write("out", {"a": "2", "b": "2"})
    assert texts("out") == {"a": "2", "b": "2"}


def test_one_run_at_a_time_by_any_name_but_a_report_meanwhile():
    Path("alias").symlink_to("out")
    with OutputFolder("out", "sweep"):
        with pytest.raises(DefcvrError, match="Another run"):
            write("alias", {"a": "1"})
        write("out", {"b": "1"}, "report")
    write("alias", {"a": "1"})


def test_links_stay_and_their_targets_are_written():
    Path("real").mkdir()
    links = {"out": "real", "real/model": "../models/new", "real/a": "../elsewhere/a"}
    for link, target in links.items():
        Path(link).symlink_to(target)
    for text in "12":
        write("out", {"a": text, "model/b": text})
        assert texts("elsewhere") | texts("models") == {"a": text, "new/b": text}
    assert all(Path(link).is_symlink() for link in links)


def test_a_model_is_saved_through_a_link():
    Path("current").symlink_to("models/first")
    for _ in range(2):
        fitted().save("current")
    assert Path("current").is_symlink()
    assert (sorted(os.listdir()), os.listdir("models")) == (["current", "models"], ["first"])
    defcvr.load("models/first")


@pytest.mark.parametrize("name", ["model.json", "weights.safetensors", "notes.txt"])
def test_a_model_does_not_replace_another_librarys(name):
    files.write_text(Path("model", name), '{"format": "layers-model"}')
    with pytest.raises(DefcvrError, match="other than a model"):
        fitted().save("model")
    assert os.listdir("model") == [name]


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_neither_a_pipe_nor_the_working_folder_is_replaced():
    with pytest.raises(DefcvrError, match="working folder"):
        fitted().save(".")
    os.mkfifo("pipe")
    Path("out.csv").symlink_to("pipe")
    with pytest.raises(DefcvrError, match="not an ordinary file"):
        files.write_text(Path("out.csv"), "1")


def test_a_result_is_written_again_but_not_over_its_input_or_another_result():
    files.write_text(Path("data/by_day.csv"), exported().to_csv(index=False))
    before, audit = texts("data"), defcvr.audit("data/by_day.csv", **COLUMNS)
    with pytest.raises(DefcvrError, match=r"by_day\.csv is an input"):
        audit.write("data")
    assert texts("data") == before
    assert audit.write("audit") == audit.write("audit") == Path("audit/report.html")
    with pytest.raises(DefcvrError, match="results of `defcvr audit`"):
        defcvr.forecast("data/by_day.csv", method="logreg_dfm", **COLUMNS).write("audit")
