"""What the fork server imports, so that every worker starts with it."""

import gc

import scipy.sparse  # noqa: F401
import torch._dynamo  # noqa: F401 - torch would import it at an optimiser's first use

import defcvr.estimators.auto
import defcvr.estimators.neural
import defcvr.experiments.running  # noqa: F401

gc.freeze()  # Collections would otherwise scan, and so copy, all of these objects in each worker.
