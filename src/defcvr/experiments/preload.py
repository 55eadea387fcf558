"""What the fork server imports, so that every worker starts with it."""

import gc
from importlib import import_module

_MODULES = (
    "scipy.sparse",
    "defcvr.estimators.auto",
    "defcvr.estimators.neural",
    "defcvr.experiments.running",
)

gc.disable()  # Imports make many objects and little garbage; collections add a third to their time.
for name in _MODULES:
    import_module(name)
gc.freeze()  # Collections would otherwise scan, and so copy, all of these objects in each worker.
gc.enable()
