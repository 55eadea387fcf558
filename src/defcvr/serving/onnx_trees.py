"""A `Trees` member as ONNX's own operator for tree ensembles."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from defcvr.data.encoder import MISSING, RARE, UNSEEN
from defcvr.serving.onnx_graph import ML_DOMAIN, Tensor
from defcvr.serving.trees import Features, Tree, Trees


def _values(features: Features, code: Callable[[int], Tensor]) -> Tensor:
    """`Features.values`, with the categories negated.

    ONNX Runtime merges tests for the values 1 to 32 by comparing the subtrees behind them, which
    it need not do for ours: the tests of one split share their subtree.
    """
    values = []
    for codes, numeric in zip(map(code, features.positions), features.numeric, strict=True):
        if numeric:
            values.append(codes.astype(np.float32).where(codes == MISSING, np.nan))
        else:
            values.append(-codes.astype(np.float32).where(codes == UNSEEN, RARE))
    return values[0].graph.stack(values)


def _nodes(tree: Tree) -> Iterator[tuple[str, int, float, int, int, int]]:
    """Each node's mode, feature, value, way for NaN, and next nodes if true and if false.

    A split of categories becomes a chain with a test for each. The leaves come last.
    """
    starts = [0, *tree.count.clip(min=1).cumsum().tolist()]
    for split, codes in enumerate(tree.left_categories()):
        children = int(tree.left[split]), int(tree.right[split])
        left, right = (starts[child] if child >= 0 else starts[-1] + ~child for child in children)
        feature = int(tree.feature[split])
        if not len(codes):
            missing_left = int(tree.missing_left[split] != 0)
            yield "BRANCH_LEQ", feature, float(tree.threshold[split]), missing_left, left, right
        for following, code in enumerate(codes.tolist(), starts[split] + 1):
            otherwise = following if following < starts[split + 1] else right
            yield "BRANCH_EQ", feature, -float(code), 0, left, otherwise
    for _ in tree.value:
        yield "LEAF", 0, 0.0, 0, 0, 0


def leaves_total(member: Trees, code: Callable[[int], Tensor]) -> Tensor:
    """The sum of the values of each row's leaves. `code` gives a column of the wide codes."""
    nodes, leaves = [], []
    for number, tree in enumerate(member.trees):
        own = [(number, at, *node) for at, node in enumerate(_nodes(tree))]
        first_leaf = len(own) - len(tree.value)
        leaves += [(number, at, 0, v) for at, v in enumerate(tree.value.tolist(), first_leaf)]
        nodes += own
    of_nodes = "treeids", "nodeids", "modes", "featureids", "values", "missing_value_tracks_true"
    names = [f"nodes_{name}" for name in (*of_nodes, "truenodeids", "falsenodeids")]
    names += [f"target_{name}" for name in ("treeids", "nodeids", "ids", "weights")]
    columns = *zip(*nodes, strict=True), *zip(*leaves, strict=True)
    attributes: dict[str, Any] = dict(zip(names, columns, strict=True))
    values = _values(member.features, code)
    total = values.graph.node(
        "TreeEnsembleRegressor", [values], np.float32, domain=ML_DOMAIN, n_targets=1, **attributes
    )
    return total.reshape(-1).astype(np.float64)
