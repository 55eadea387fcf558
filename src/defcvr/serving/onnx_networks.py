"""A predictor's torch modules as ONNX, traced by torch's own exporter."""

import logging
import warnings
from contextlib import redirect_stdout
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from defcvr.errors import DefcvrError
from defcvr.serving.networks import DelayNetwork, Network
from defcvr.serving.onnx_graph import OPSET


class _PlainerCalls(TorchFunctionMode):
    """Rewrites two calls that the exporter gets wrong."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.squeeze and len(args) == 2 and isinstance(args[1], int):
            # Torch leaves an axis alone unless its size is 1. ONNX's Squeeze fails on it.
            if args[0].shape[args[1]] != 1:
                return args[0]
        elif func is torch.baddbmm and not kwargs:  # In torch 2.6, it fixes the number of rows.
            return args[0] + args[1] @ args[2]
        return func(*args, **kwargs or {})


class _MeanOfCopies(nn.Module):
    def __init__(self, network: Network) -> None:
        super().__init__()
        self.module = network.module

    def forward(self, codes: Tensor, elapsed: Tensor | None = None) -> Tensor:
        with _PlainerCalls():
            by_copy = self.module(codes) if elapsed is None else self.module.arrived(codes, elapsed)
        return by_copy.mean(1)


def traced(network: Network) -> Any:
    """The graph from codes `(rows, fields)` and, for a delay, times `(rows, 1)`, to `(rows,)`."""
    examples = [torch.zeros(3, len(network.sizes), dtype=torch.int64)]
    if is_delay := isinstance(network, DelayNetwork):
        examples.append(torch.ones(3, 1))
    # Without a maximum, torch 2.6 takes a slice up to the end for a condition on the rows.
    rows, level = torch.export.Dim("rows", max=2**31), logging.root.manager.disable
    logging.disable(logging.WARNING)  # The exporter and its optimisers narrate every step.
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(None), torch.no_grad():
            program = torch.onnx.export(
                _MeanOfCopies(network).eval(),
                tuple(examples),
                dynamic_shapes=tuple({0: rows} for _ in examples),
                opset_version=OPSET,
                dynamo=True,
                optimize=True,  # It inlines the exporter's functions, which lie outside the graph.
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise DefcvrError(
            f"torch cannot export this {'delay' if is_delay else 'backbone'} to ONNX: {reason}. "
            "It must not branch on its inputs' values or on the number of rows. If it does not, "
            "upgrade torch."
        ) from error
    finally:
        logging.disable(level)
    assert program is not None
    graph = program.model_proto.graph
    for node in graph.node:
        node.ClearField("metadata_props")  # The tracer's stack traces hold this machine's paths.
    return graph
