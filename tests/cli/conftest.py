import os
import sys

import pytest


@pytest.fixture(autouse=True)
def _as_a_new_process(tmp_path, monkeypatch):
    """An empty working folder, and none of what a command changes in its process outlasts it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["defcvr"])
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setenv("PYTHONPATH", os.getenv("PYTHONPATH", ""))
    monkeypatch.delenv("DEFCVR_DEBUG", raising=False)
