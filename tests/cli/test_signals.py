"""Ctrl-C and SIGTERM stop fits that would otherwise never end."""

import os
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

import defcvr
from cli.commands import PROGRAM, SMALL, run
from defcvr.methods.callbacks.stopping import TrialStopping
from user_samples import COLUMNS, exported
from windows import needs_posix

pytestmark = needs_posix

ENDLESS = [*SMALL, "trainer.stopping=none", "trainer.max_epochs=10000000"]
ENDLESS += ["trainer.checkpoint_seconds=0", "hydra.run.dir=out"]


def handlers():
    return [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]


def during_a_fit(number, monkeypatch):
    monkeypatch.setattr(TrialStopping, "on_train_batch_end", lambda *_: signal.raise_signal(number))


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_run_exits_with_the_signals_status(number, status, monkeypatch):
    during_a_fit(number, monkeypatch)
    before = handlers()
    with pytest.raises(SystemExit) as stop:
        run("train", "method=mf", *ENDLESS)
    assert (stop.value.code, handlers(), os.listdir("out")) == (status, before, [])


def test_python_sees_a_keyboard_interrupt_and_keeps_its_handlers(monkeypatch):
    def interrupt(*_):
        seen.append(handlers())
        signal.raise_signal(signal.SIGINT)

    seen, before = [], handlers()
    monkeypatch.setattr(TrialStopping, "on_train_batch_end", interrupt)
    with pytest.raises(KeyboardInterrupt):
        defcvr.CVRModel("logreg", **COLUMNS).fit(exported())
    assert seen == [before] == [handlers()]


def alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.mark.parametrize(
    ("line", "send", "number"),
    [
        ("train -m method=mf seed=range(4) hydra.launcher.workers=2", os.kill, signal.SIGTERM),
        ("compare study.methods=[mf] grid=none workers=1", os.killpg, signal.SIGINT),
    ],
)
def test_a_sweep_or_study_stops_and_leaves_no_worker(line, send, number):
    process = subprocess.Popen(
        [*PROGRAM, *line.split(), *ENDLESS], stderr=subprocess.PIPE, start_new_session=True
    )
    try:
        while process.poll() is None and not any(Path("out").rglob("*.ckpt")):
            time.sleep(0.05)
        workers = psutil.Process(process.pid).children(recursive=True)
        send(process.pid, number)
        _, errors = process.communicate(timeout=120)  # Every worker holds the pipe open.
        assert (process.returncode, errors) == (128 + number, b"")
        psutil.wait_procs([worker for worker in workers if alive(worker)], timeout=10)
        assert not any(map(alive, workers))
    finally:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
