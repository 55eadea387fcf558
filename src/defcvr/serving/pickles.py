"""A predictor is pickled in its stored format, so that pickles outlast our classes."""

import copyreg
import sys
from typing import Any

from defcvr.config.spec import ComponentSpec
from defcvr.serving import storage
from defcvr.serving.predictor import Predictor

Part = ComponentSpec


class Model:
    """What version 0.1 pickled in place of a predictor. It turns into one as it is unpickled."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        stored = {name: state[name].to_json() for name in ("encoder", "curve")}
        stored |= {name: state[name] and state[name].config() for name in ("backbone", "delay")}
        stored |= {"format": 1, "about": state["about"]}
        vars(self).update(vars(storage.restore(stored, state["weights"])))
        self.__class__ = Predictor  # type: ignore[assignment]


def register() -> None:
    copyreg.pickle(Predictor, lambda predictor: (storage.restore, storage.dump(predictor)))
    sys.modules["defcvr.model"] = sys.modules["defcvr.parts"] = sys.modules[__name__]
