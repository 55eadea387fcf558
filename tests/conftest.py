import os
import signal
from pathlib import Path

import pytest

from windows import posix_files, windows_rules  # noqa: F401 - fixtures

os.environ["OMP_NUM_THREADS"] = "1"  # The tests are small, and run side by side.
os.environ["WANDB_ERROR_REPORTING"] = "false"
if "DEFCVR_DATA" in os.environ:  # Tests change folders, which a relative path would not survive.
    os.environ["DEFCVR_DATA"] = str(Path(os.environ["DEFCVR_DATA"]).resolve())
if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:  # As in a shell's background job.
    signal.signal(signal.SIGINT, signal.default_int_handler)  # Children then get the default.

_NO_SYMLINK_PRIVILEGE = 1314


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except OSError as error:
        if getattr(error, "winerror", None) == _NO_SYMLINK_PRIVILEGE:
            pytest.skip("Windows makes symbolic links only in Developer Mode")
        raise


@pytest.fixture(autouse=True, scope="session")
def _own_cache(tmp_path_factory):
    os.environ["DEFCVR_CACHE"] = str(tmp_path_factory.mktemp("cache"))
