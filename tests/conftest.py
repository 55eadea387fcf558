import os
from pathlib import Path

import pytest

os.environ["OMP_NUM_THREADS"] = "1"  # The tests are small, and run side by side.
os.environ["WANDB_ERROR_REPORTING"] = "false"
if "DEFCVR_DATA" in os.environ:  # Tests change folders, which a relative path would not survive.
    os.environ["DEFCVR_DATA"] = str(Path(os.environ["DEFCVR_DATA"]).resolve())


@pytest.fixture(autouse=True, scope="session")
def _own_cache(tmp_path_factory):
    os.environ["DEFCVR_CACHE"] = str(tmp_path_factory.mktemp("cache"))
