"""A predictor's torch modules as ONNX, traced by torch's own exporter."""

import logging
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from defcvr.errors import DefcvrError
from defcvr.serving.networks import DelayNetwork, Network
from defcvr.serving.onnx_graph import OPSET


class _MeanOfCopies(nn.Module):
    def __init__(self, network: Network) -> None:
        super().__init__()
        self.module = network.module

    def forward(self, codes: Tensor, elapsed: Tensor | None = None) -> Tensor:
        by_copy = self.module(codes) if elapsed is None else self.module.arrived(codes, elapsed)
        return by_copy.mean(1)


def _squeeze(values: Any, dim: int) -> Any:
    """Torch leaves an axis alone unless its size is 1. The stock translation fails on it."""
    from onnxscript import opset18

    if values.shape[dim] != 1:
        return opset18.Identity(values)
    axes: Any = opset18.Constant(value_ints=[dim])
    return opset18.Squeeze(values, axes)


def traced(network: Network) -> Any:
    """The graph from codes `(rows, fields)` and, for a delay, times `(rows, 1)`, to `(rows,)`."""
    examples = [torch.zeros(3, len(network.sizes), dtype=torch.int64)]
    if is_delay := isinstance(network, DelayNetwork):
        examples.append(torch.ones(3, 1))
    rows, level = torch.export.Dim("rows"), logging.root.manager.disable
    logging.disable(logging.WARNING)  # The exporter and its optimisers narrate every step.
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            program = torch.onnx.export(
                _MeanOfCopies(network).eval(),
                tuple(examples),
                dynamic_shapes=tuple({0: rows} for _ in examples),
                opset_version=OPSET,
                custom_translation_table={torch.ops.aten.squeeze.dim: _squeeze},
                dynamo=True,
                optimize=True,  # It inlines the exporter's functions, which lie outside the graph.
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise DefcvrError(
            f"torch cannot export this {'delay' if is_delay else 'backbone'} to ONNX: {reason}. "
            "It must not branch on its inputs' values or on the number of rows."
        ) from error
    finally:
        logging.disable(level)
    assert program is not None
    graph = program.model_proto.graph
    for node in graph.node:
        node.ClearField("metadata_props")  # The tracer's stack traces hold this machine's paths.
    return graph
