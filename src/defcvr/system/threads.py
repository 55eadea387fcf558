"""How many cores there are to use, and how many threads torch and LightGBM may start."""

import math
import os
import sys

import psutil

from defcvr.errors import DefcvrError
from defcvr.system.cgroups import cpu_quota


def cores() -> int:
    """Those that the process may run on, within its container's quota if it has one."""
    process = psutil.Process()
    allowed = len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else os.cpu_count()
    return math.ceil(min(allowed or 1, cpu_quota()))


def lightgbm_threads(wanted: int) -> int:
    """Imports LightGBM, and gives the `num_threads` that is safe for it, up to `wanted`."""
    try:
        import lightgbm  # noqa: F401
    except OSError as error:  # Its wheels link to OpenMP, but do not bring it.
        raise DefcvrError(
            f"LightGBM cannot be loaded: {str(error)[:200]}. It needs the OpenMP library. On "
            "macOS run `brew install libomp`, and on Debian `apt install libgomp1`. On Windows, "
            "install the Visual C++ Redistributable."
        ) from error
    return 1 if avoid_openmp_clash() else min(wanted, cores())


def avoid_openmp_clash() -> bool:
    """Holds torch to one thread if LightGBM must be held to one too, and says whether it must.

    On macOS each loads a libomp of its own. Once a process has both, a thread that either starts
    can crash it (pytorch/pytorch#191933 and #121101). So call this after importing either.
    """
    clash = sys.platform == "darwin" and "torch" in sys.modules and "lightgbm" in sys.modules
    if clash:
        sys.modules["torch"].set_num_threads(1)
    return clash
