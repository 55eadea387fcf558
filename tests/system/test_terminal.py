"""No control character of the user's reaches the terminal, by any way."""

import io
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from rich.console import Console

import defcvr
from cli.commands import error, run
from defcvr.system import progress
from defcvr.terminal import one_line
from user_samples import COLUMNS, arguments, exported

ODD = "\x1b]0;x\x07\x9b2J\r\u202e"
SHOWN = r"\x1b]0;x\x07\x9b2J \u202e"
CAMPAIGN, DEVICE = f"campaign{ODD}c", f"device{ODD}d"


def assert_escaped(text):
    assert not re.search("[\x1b\x07\x9b\r\u202e]", text), ascii(text)
    assert r"\x1b" in text, text


@pytest.fixture(scope="module")
def clicks():
    """One campaign falls, so that verdicts and alerts name it."""
    frame = exported(rows=12_000, slump=20)
    for name in ("campaign", "device"):
        frame[name] = ODD + frame[name].astype(str)
    return frame.rename(columns={"campaign": CAMPAIGN, "device": DEVICE})


def test_other_text_is_kept():
    text = "東京 שלום 👩\u200d💻 C:\\new"
    assert one_line(f"a{ODD}\n{text}") == f"a{SHOWN} {text}"


def test_commands(clicks, capfd, posix_files):
    path, model = f"log{ODD}.parquet", f"model=train{ODD}/model"
    clicks.to_parquet(path)
    log = [*arguments(path), f"dataset.categorical=[{CAMPAIGN},{DEVICE}]"]
    quick = ["method=logreg_dfm", "trainer.max_epochs=2"]
    for command, *settings in (
        ["train", *log, *quick, "dataset.as_of=2024-02-05"],
        ["audit", *log],
        ["forecast", *log, model, f"by={CAMPAIGN}"],
        ["backtest", *log, *quick, "cutoffs=1", f"by={CAMPAIGN}"],
        ["abtest", *log, f"arm={DEVICE}", f"control={ODD}device_1"],
        ["monitor", *log, model, f"by={CAMPAIGN}"],
        ["explain", model],
        ["train", "-m", *log, "method=counting", "hydra/launcher=basic"],
    ):
        with suppress(SystemExit):  # An error would not show the folder's name.
            run(command, *settings, f"hydra.run.dir={command}{ODD}{'m' * ('-m' in settings)}")
        assert_escaped(printed := "".join(capfd.readouterr()))
        assert f"Written to {command}{SHOWN}" in printed.replace(f"{Path.cwd()}/", "")
    run("predict", model, f"input={path}", f"output={ODD}.csv")
    assert_escaped("".join(capfd.readouterr()))
    Path("bad.csv").write_text(f'clicked_at,bought_at,campaign\x1b\n"{ODD}",,a\n', "utf-8")
    for line in (
        ["audit", *arguments(f"none{ODD}.csv")],
        ["audit", *arguments("bad.csv")],
        ["audit", *arguments("bad.csv"), "dataset.categorical=[]", "dataset.numeric=[]"],
        ["audit", f"dataset={ODD}"],
        ["audit", *log, f"hydra.run.dir={path}/within"],
    ):
        assert_escaped(error(*line))


def test_python(clicks):
    log = COLUMNS | {"categorical": [CAMPAIGN, DEVICE]}
    model = defcvr.CVRModel("logreg_dfm", as_of="2024-02-05", **log).fit(clicks)
    assert_escaped(repr(model))
    for result in (
        model.explain(),
        model.monitor(clicks, by=CAMPAIGN),
        model.forecast(clicks, by=[CAMPAIGN]),
        defcvr.abtest(clicks, arm=DEVICE, control=f"{ODD}device_1", **log),
        defcvr.audit(clicks.assign(**{DEVICE: clicks["bought_at"].isna().astype(str)}), **log),
    ):
        parts = (getattr(result, name, ()) for name in ("findings", "alerts", "changes"))
        sentences = [str(each) for part in parts for each in part]
        assert_escaped("\n".join([repr(result), result.verdict(), *sentences, *model.notes_]))
    with pytest.raises(defcvr.DefcvrError) as refusal:
        defcvr.audit(clicks, **COLUMNS)
    assert_escaped(str(refusal.value))


def test_a_librarys_warning_and_traceback():
    code = "import warnings; from defcvr.cli import process; process.prepare(); "
    code += f"warnings.warn({ODD!a}); raise RuntimeError({ODD!a})"
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True).stderr.decode()
    assert f"UserWarning: {SHOWN}" in printed
    assert f"RuntimeError: {SHOWN}" in printed


def test_a_progress_bar(monkeypatch):
    monkeypatch.setattr(progress, "is_shown", lambda: True)
    screen = Console(file=io.StringIO(), width=200)
    with progress.progress(ODD) as advance:
        screen.print(progress._bars)
        advance(title=f"{ODD}2")
        screen.print(progress._bars)
    assert screen.file.getvalue().count(SHOWN) == 2
