"""Writing an ONNX graph as one would write NumPy: an operation on a `Tensor` adds a node."""

from collections.abc import Sequence
from itertools import count
from typing import Any

import numpy as np
import onnx
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import ArrayLike, DTypeLike
from onnx import helper, numpy_helper

OPSET, ML_DOMAIN = 18, "ai.onnx.ml"
_ML_OPSET, _IR = 2, 8
_INSIDE = "defcvr/"
"""Starts every inner name of the graph, so that none is also the name of a column."""
_ARITHMETIC: dict[np.ufunc, str] = {
    np.add: "Add",
    np.subtract: "Sub",
    np.multiply: "Mul",
    np.true_divide: "Div",
    np.remainder: "Mod",
    np.negative: "Neg",
    np.exp: "Exp",
    np.maximum: "Max",
    np.minimum: "Min",
}
_TESTS: dict[np.ufunc, str] = {
    np.less: "Less",
    np.greater_equal: "GreaterOrEqual",
    np.equal: "Equal",
    np.isnan: "IsNaN",
}


def _onnx_type(dtype: DTypeLike) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


class Tensor(NDArrayOperatorsMixin):
    """An input of the graph, or the output of a node. Unlike NumPy, it does not mix types."""

    def __init__(self, graph: "Graph", name: str, dtype: DTypeLike) -> None:
        self.graph, self.name, self.dtype = graph, name, np.dtype(dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **_: Any) -> Any:
        inputs = tuple(self.graph.tensor(each, self.dtype) for each in inputs)
        if ufunc is np.floor_divide:  # Of whole numbers, which ONNX would round towards 0.
            return (inputs[0] - inputs[0] % inputs[1]) / inputs[1]
        if ufunc in _TESTS:
            return self.graph.node(_TESTS[ufunc], inputs, bool)
        return self.graph.node(_ARITHMETIC[ufunc], inputs, self.dtype)

    def astype(self, dtype: DTypeLike) -> "Tensor":
        return self.graph.node("Cast", [self], dtype, to=_onnx_type(dtype))

    def reshape(self, *shape: int) -> "Tensor":
        return self.graph.node("Reshape", [self, self.graph.tensor(shape, np.int64)], self.dtype)

    def sum(self, axis: int) -> "Tensor":
        axes = self.graph.tensor([axis], np.int64)
        return self.graph.node("ReduceSum", [self, axes], self.dtype, keepdims=0)

    def where(self, condition: "Tensor", other: Any) -> "Tensor":
        """Itself where the `condition` does not hold, and `other` where it does."""
        other = self.graph.tensor(other, self.dtype)
        return self.graph.node("Where", [condition, other, self], self.dtype)

    def column(self) -> "Tensor":
        return self.reshape(-1, 1)

    def look_up(self, table: np.ndarray) -> "Tensor":
        """`table[self]`, with floats in double precision."""
        found = self.graph.node("Gather", [self.graph.tensor(table), self], table.dtype)
        return found.astype(np.float64) if table.dtype == np.float32 else found

    def count_at_or_below(self, edges: ArrayLike) -> "Tensor":
        """`searchsorted(edges, self, side="right")`. ONNX has no operator that searches."""
        return (self.column() >= np.append(edges, np.nan)).astype(np.int64).sum(1)


class Graph:
    """Its inputs and outputs all have the shape `(rows,)`."""

    def __init__(self) -> None:
        self._nodes: list[Any] = []
        self._constants: list[Any] = []
        self._inputs: list[Any] = []
        self._outputs: list[Any] = []
        self._names = (f"{_INSIDE}{number}" for number in count())

    def input(self, name: str, dtype: DTypeLike) -> Tensor:
        self._inputs.append(helper.make_tensor_value_info(name, _onnx_type(dtype), ["rows"]))
        return Tensor(self, name, dtype)

    def output(self, name: str, tensor: Tensor) -> None:
        self._nodes.append(helper.make_node("Identity", [tensor.name], [name]))
        kind = _onnx_type(tensor.dtype)
        self._outputs.append(helper.make_tensor_value_info(name, kind, ["rows"]))

    def tensor(self, values: Any, dtype: DTypeLike | None = None) -> Tensor:
        """A constant, unless it is a tensor already."""
        if isinstance(values, Tensor):
            return values
        constant = numpy_helper.from_array(array := np.asarray(values, dtype), next(self._names))
        self._constants.append(constant)
        return Tensor(self, constant.name, array.dtype)

    def node(self, kind: str, inputs: Sequence[Tensor], dtype: DTypeLike, **more: Any) -> Tensor:
        output = Tensor(self, next(self._names), dtype)
        names = [each.name for each in inputs]
        self._nodes.append(helper.make_node(kind, names, [output.name], **more))
        return output

    def full(self, value: float) -> Tensor:
        """The value for each row, as int64 or float64."""
        rows = self.node("Shape", [Tensor(self, self._inputs[0].name, object)], np.int64)
        constant = self.tensor(value)
        return self.node("Expand", [constant, rows], constant.dtype)

    def stack(self, columns: Sequence[Tensor]) -> Tensor:
        """`(rows, columns)`."""
        return self.node("Concat", [each.column() for each in columns], columns[0].dtype, axis=1)

    def call(self, other: Any, inputs: Sequence[Tensor], dtype: DTypeLike) -> Tensor:
        """The one output of another graph, which becomes a part of this one."""
        other = onnx.compose.add_prefix_graph(other, f"{next(self._names)}/")
        for given, own in zip(inputs, other.input, strict=True):
            self._nodes.append(helper.make_node("Identity", [given.name], [own.name]))
        self._nodes += other.node
        self._constants += other.initializer
        return Tensor(self, other.output[0].name, dtype)

    def model(self, **about: Any) -> Any:
        return helper.make_model(
            helper.make_graph(self._nodes, "defcvr", self._inputs, self._outputs, self._constants),
            opset_imports=[
                helper.make_opsetid("", OPSET),
                helper.make_opsetid(ML_DOMAIN, _ML_OPSET),
            ],
            ir_version=_IR,
            **about,
        )
