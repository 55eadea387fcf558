"""A model as one ONNX graph, from the user's columns to those that `predict` adds."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from defcvr import __version__
from defcvr.data.encoder import CONSTANT, Categorical
from defcvr.data.io.writing import without_clashes
from defcvr.errors import DefcvrError
from defcvr.serving.predict import PredictSettings
from defcvr.serving.predictor import Predictor
from defcvr.system.files import atomic

_MOST_BYTES = 2**31 - 2**27
"""Of weights. A protobuf message holds 2 GB, and the vocabularies need room too."""
RULES = (
    "One input per column, of shape (rows,). A numeric column is float64, NaN where missing. "
    "A categorical column is text without surrounding spaces, in Unicode NFC, '' where missing; "
    "write whole numbers in decimal digits. '7.0' counts as '7', and 'True' and 'TRUE' as 'true' "
    "(likewise 'false'). An elapsed time is float64, in days. A click time is float64, in seconds "
    "since 1970 on the log's wall clock; without one, any effect of the hour or the weekday is "
    "left out. Each output is float32, of shape (rows,)."
)


def write_onnx(
    model: Predictor,
    path: Path,
    horizon: Any = None,
    elapsed: str | None = None,
    click_time: str | None = None,
) -> tuple[list[str], list[str]]:
    """Returns the names of the graph's inputs, and those of its outputs.

    Args:
        horizon: Adds the output `cvr_horizon`.
        elapsed: Adds an input of this name, and the output `cvr_pending`.
        click_time: Adds an input of this name.
    """
    asked = PredictSettings(horizon, elapsed)
    reach, elapsed = asked.reach(model.curve.clock), asked.elapsed
    click_time = PredictSettings(click_time=click_time).click_time
    _check(model, path, reads_delay=bool(reach is not None or elapsed))
    from defcvr.serving.onnx_graph import Graph
    from defcvr.serving.onnx_predictor import OnnxPredictor

    kinds = {f.name: object if isinstance(f, Categorical) else float for f in model.encoder.inputs}
    for setting, name in ("elapsed", elapsed), ("click_time", click_time):
        if name in kinds:
            raise DefcvrError(f"{setting}={name} is an input already. Choose another name.")
        kinds |= {name: float} if name else {}
    given = {
        "expected_value": model.value,
        "cvr_horizon": reach is not None,
        "cvr_pending": elapsed,
    }
    outputs = ["cvr", *(name for name in given if given[name])]
    graph, inputs = Graph(), without_clashes(list(kinds), outputs)
    columns = {own: graph.input(name, kinds[own]) for own, name in zip(kinds, inputs, strict=True)}
    scorer = OnnxPredictor(model, graph, columns, columns[click_time] if click_time else None)

    scores = [cvr := scorer.cvr()]
    if model.value:
        scores.append(cvr * scorer.conversion_value())
    if reach is not None:
        scores.append(cvr * scorer.arrived(graph.full(reach)))
    if elapsed:  # A graph cannot refuse a time below 0, so that gives NaN too.
        days = columns[elapsed].where(columns[elapsed] < 0, np.nan)
        unknown: Any = np.isnan(days)
        scores.append(scorer.pending(days.where(unknown, 0)).where(unknown, np.nan))
    for name, score in zip(outputs, scores, strict=True):
        graph.output(name, score.astype(np.float32))
    whole = graph.model(producer_name="defcvr", producer_version=__version__, doc_string=RULES)
    with atomic(path) as scratch:
        scratch.write_bytes(whole.SerializeToString())
    return inputs, outputs


def _check(model: Predictor, path: Path, reads_delay: bool) -> None:
    parts = [*model.members, *model.value, *([model.delay] if reads_delay and model.delay else [])]
    kinds = {part.kind for part in parts}
    if path.suffix.lower() != ".onnx" or path.is_dir():
        raise DefcvrError(f"A model is exported to a file that ends in .onnx, not to {path}.")
    if not find_spec("onnx") or (kinds & {"backbone", "censored"} and not find_spec("onnxscript")):
        raise DefcvrError("Exporting to ONNX needs an extra: pip install 'defcvr[onnx]'.")
    if model.encoder.inputs == (CONSTANT,):
        raise DefcvrError("This model has no features, so it predicts a constant. Train with some.")
    if "linked_heads" in kinds:
        raise DefcvrError("A model of fnc or bidefuse has no ONNX form. Use `defcvr predict`.")
    if sum(4 * array.size for part in parts for array in part.dump()[1].values()) > _MOST_BYTES:
        raise DefcvrError("An ONNX file holds 2 GB. Lower backbone.dim or dataset.hash_bits.")
