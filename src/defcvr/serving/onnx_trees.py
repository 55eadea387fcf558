"""A `Trees` member as ONNX's own operator for tree ensembles."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from defcvr.data.encoder import MISSING, RARE, UNSEEN
from defcvr.serving.trees import Features, Tree, Trees


def tree_inputs(features: Features, codes: Mapping[int, Tensor]) -> Tensor:
    """`Features.values`, with the categories negated.

    ONNX Runtime merges tests for the values 1 to 32 by comparing the subtrees behind them, which
    it need not do for ours: the tests of one split share their subtree.
    """
    values = []
    for at, numeric in zip(features.positions, features.numeric, strict=True):
        code = codes[at].float()
        if numeric:
            values.append(code.where(code != MISSING, torch.nan))
        else:
            values.append(-code.where(code != UNSEEN, RARE))
    return torch.stack(values, 1)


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


def ensemble_node(member: Trees, inputs: str, output: str) -> Any:
    """From `tree_inputs` to the sum of the leaves' values, `(rows, 1)`."""
    from onnx.helper import make_node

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
    return make_node(
        "TreeEnsembleRegressor", [inputs], [output], domain="ai.onnx.ml", n_targets=1, **attributes
    )
