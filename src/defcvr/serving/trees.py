"""Boosted trees as a member: plain arrays, which can be checked, and scored without LightGBM."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from defcvr.data.curve import DelayCurve
from defcvr.data.encoder import MISSING, RARE, UNSEEN, Categorical, Encoder, Numeric
from defcvr.data.table import Codes, Flags, Floats, Index
from defcvr.serving.leaf_masks import LeafMasks
from defcvr.serving.members import Arrays, Member, check_columns

_LEAVES_AT_ONCE = 2**13
"""In one `LeafMasks`, whose size is its leaves times the codes that its splits name."""


@dataclass(frozen=True)
class Features:
    """What trees split on: some columns of the wide codes.

    Attributes:
        positions, sizes: Of those columns.
        numeric: Whether each is ordered, or holds categories.
    """

    positions: tuple[int, ...]
    sizes: tuple[int, ...]
    numeric: tuple[bool, ...]

    @classmethod
    def of(cls, encoder: Encoder) -> "Features":
        """The fields, with each number in its fine bins."""
        fine = encoder.fine_columns
        positions = tuple(
            at if isinstance(field, Categorical) else fine.get(field.name, at)
            for at, field in enumerate(encoder.fields)
        )
        return cls._at(encoder, {at: encoder.columns[at].size for at in positions})

    @classmethod
    def restore(cls, stored: list[list[int]], encoder: Encoder) -> "Features":
        columns = {at: int(size) for at, size in stored}
        check_columns(columns, encoder)
        return cls._at(encoder, columns)

    @classmethod
    def _at(cls, encoder: Encoder, columns: dict[int, int]) -> "Features":
        numeric = tuple(isinstance(encoder.columns[at], Numeric) for at in columns)
        return cls(tuple(columns), tuple(columns.values()), numeric)

    def values(self, codes: Codes) -> NDArray[np.float32]:
        return _as_split(codes.take(self.positions, 1), np.array(self.numeric))


def _as_split(codes: Index, numeric: Flags | bool) -> NDArray[np.float32]:
    """The codes, with NaN for a missing number. An unseen value goes where rare ones go."""
    values = codes.astype(np.float32)
    values[values == UNSEEN] = RARE
    values[(values == MISSING) & numeric] = np.nan
    return values


@dataclass(frozen=True)
class Tree:
    """`n` splits, the root first, and `n + 1` leaves.

    Attributes:
        feature: Of each split, as a place among the `Features`.
        threshold: A number goes left if its code is at most this.
        missing_left: 1 if a missing number does.
        count: How many of `categories` are each split's own; 0 if it splits a number.
        categories: The codes that go left, one split's after another's.
        left, right: A later split, or `~leaf`.
        value: Of each leaf.
    """

    feature: Index
    threshold: Index
    missing_left: Index
    count: Index
    categories: Index
    left: Index
    right: Index
    value: Floats

    @classmethod
    def from_lightgbm(cls, root: dict[str, Any]) -> "Tree":
        """From a `tree_structure` of `Booster.dump_model` that has a split."""
        splits, leaves, waiting = {}, {}, [root]
        while waiting:
            if "split_index" in (node := waiting.pop()):
                splits[node["split_index"]] = node
                waiting += node["left_child"], node["right_child"]
            else:
                leaves[node["leaf_index"]] = node["leaf_value"]
        rows, categories = [], []
        for _, node in sorted(splits.items()):
            children = node["left_child"], node["right_child"]
            codes, threshold, missing_left = [], 0, node["default_left"]
            if node["decision_type"] == "==":
                codes = [int(code) for code in str(node["threshold"]).split("||")]
            else:
                threshold = int(np.clip(node["threshold"], 0, np.iinfo(np.int32).max))
                if node["missing_type"] == "None":
                    # Training met none. LightGBM would take it for the least of all numbers.
                    left, right = (c.get("internal_weight", c.get("leaf_weight")) for c in children)
                    missing_left = left >= right
            places = (
                c["split_index"] if "split_index" in c else ~c["leaf_index"] for c in children
            )
            rows.append([node["split_feature"], threshold, missing_left, len(codes), *places])
            categories += codes
        feature, limit, missing, count, lefts, rights = np.array(rows, np.int32).T
        value = np.array([leaves[at] for at in range(len(leaves))], np.float64)
        return cls(
            feature, limit, missing, count, np.array(categories, np.int32), lefts, rights, value
        )

    def left_categories(self) -> list[Index]:
        """For each split."""
        return np.split(self.categories, np.cumsum(self.count)[:-1])

    def check(self, features: Features) -> None:
        """Raises a ValueError unless every row reaches a leaf, reading nothing out of bounds."""
        size, children = len(self.feature), np.stack([self.left, self.right])
        each_once = np.array_equal(np.sort(children, None), np.r_[-size - 1 : 0, 1:size])
        if not (size and each_once and ((children < 0) | (children > np.arange(size))).all()):
            raise ValueError("the splits of a tree do not form a tree")
        if not ((self.feature >= 0) & (self.feature < len(features.sizes))).all():
            raise ValueError("a tree splits a feature that it does not have")
        if ((self.count == 0) != np.take(features.numeric, self.feature)).any():
            raise ValueError("a tree splits a number as text, or text as a number")
        sizes = np.repeat(np.take(features.sizes, self.feature), self.count)
        if not ((self.categories >= 0) & (self.categories < sizes)).all():
            raise ValueError("a tree splits on a code that its field does not have")
        if not np.isfinite(self.value).all():
            raise ValueError("a leaf of a tree is infinite")

    def sides(self) -> Iterator[tuple[int, int]]:
        """For each split, the leaves to its left and to its right, as bits."""
        children = list(zip(self.left.tolist(), self.right.tolist(), strict=True))
        below = {~leaf: 1 << leaf for leaf in range(len(self.value))}
        for split, (left, right) in reversed(list(enumerate(children))):
            below[split] = below[left] | below[right]
        return ((below[left], below[right]) for left, right in children)


def _leaf_masks(features: Features, trees: Sequence[Tree]) -> LeafMasks:
    most = max(len(tree.value) for tree in trees)
    word = np.dtype("<u2" if most <= 16 else "<u4" if most <= 32 else "<u8")
    bits = 8 * word.itemsize
    splits: dict[int, list[Any]] = defaultdict(list)
    words = -(-most // bits)
    leaves = np.zeros((len(trees), words * bits))
    for number, tree in enumerate(trees):
        leaves[number, : len(tree.value)] = tree.value
        rules = tree.threshold.tolist(), tree.missing_left.tolist(), tree.left_categories()
        for feature, sides, *rule in zip(tree.feature.tolist(), tree.sides(), *rules, strict=True):
            closed = b"".join(side.to_bytes(words * word.itemsize, "little") for side in sides)
            splits[feature].append((number, ~np.frombuffer(closed, word).reshape(2, -1), *rule))

    unused = np.arange(words * bits) >= np.array([[len(tree.value)] for tree in trees])
    every_leaf = np.packbits(~unused, 1, bitorder="little").view(word)
    columns, tables, start = [], [], 0
    for feature, own in splits.items():
        numeric = features.numeric[feature]
        values = _as_split(np.arange(features.sizes[feature]), numeric)
        if not numeric:  # The categories that no split names all go right.
            values[~np.isin(values, np.concatenate([categories for *_, categories in own]))] = -1
        distinct, rows = np.unique(values, return_inverse=True)
        table = np.repeat(every_leaf[:, :, None], len(distinct), 2)
        for number, still_open, threshold, missing_left, categories in own:
            if numeric:
                goes_left = ~(distinct > threshold) if missing_left else distinct <= threshold
            else:
                goes_left = np.zeros(len(distinct), bool)
                goes_left[distinct.searchsorted(categories[categories != UNSEEN])] = True
            table[number] &= np.where(goes_left, still_open[1, :, None], still_open[0, :, None])
        columns.append((features.positions[feature], (start + rows).astype(np.int32)))
        tables.append(table.reshape(-1, len(distinct)).T)
        start += len(distinct)
    masks = np.ascontiguousarray(np.concatenate(tables))
    return LeafMasks(tuple(columns), masks, np.pad(leaves.reshape(-1, bits), ((0, 0), (0, 1))))


@dataclass(frozen=True)
class Trees(Member):
    """`intercept + sum over the trees of the value of the row's leaf`."""

    kind = "trees"
    features: Features
    intercept: float
    trees: tuple[Tree, ...] = ()

    @property
    def columns(self) -> Mapping[int, int]:
        return dict(zip(self.features.positions, self.features.sizes, strict=True))

    @cached_property
    def _blocks(self) -> list[LeafMasks]:
        size = max(_LEAVES_AT_ONCE // max((len(tree.value) for tree in self.trees), default=1), 1)
        starts = range(0, len(self.trees), size)
        return [_leaf_masks(self.features, self.trees[start : start + size]) for start in starts]

    def logit(self, codes: Codes) -> Floats:
        total = np.full(len(codes), self.intercept)
        for block in self._blocks:
            total += block.total(codes)
        return total

    def row_logit(self, codes: Sequence[int]) -> float:
        total = self.intercept
        for block in self._blocks:
            total += block.row_total(codes)
        return total

    def scaled(self, factor: float) -> Self:
        trees = tuple(replace(tree, value=factor * tree.value) for tree in self.trees)
        return replace(self, intercept=factor * self.intercept, trees=trees)

    def dump(self) -> tuple[dict[str, Any], Arrays]:
        """Each array holds one attribute of all trees, one tree's after another's."""
        description = {
            "columns": list(self.columns.items()),
            "intercept": self.intercept,
            "splits": [len(tree.feature) for tree in self.trees],
        }
        names = [field.name for field in fields(Tree)] if self.trees else []
        return description, {n: np.concatenate([getattr(t, n) for t in self.trees]) for n in names}

    @classmethod
    def restore(
        cls, stored: Mapping[str, Any], arrays: Arrays, encoder: Encoder, curve: DelayCurve
    ) -> Self:
        def pieces(name: str, lengths: list[int]) -> list[np.ndarray]:
            array, kind = arrays[name], np.float64 if name == "value" else np.int32
            if array.dtype != kind or array.shape != (sum(lengths),) or min(lengths) < 0:
                raise ValueError(f"the trees' '{name}' has the wrong type or length")
            return np.split(array, np.cumsum(lengths)[:-1])

        features, trees = Features.restore(stored["columns"], encoder), []
        if (splits := stored["splits"]) or arrays:
            lengths = {
                "categories": [int(count.sum()) for count in pieces("count", splits)],
                "value": [count + 1 for count in splits],
            }
            parts = (pieces(field.name, lengths.get(field.name, splits)) for field in fields(Tree))
            trees = [Tree(*attributes) for attributes in zip(*parts, strict=True)]
        for tree in trees:
            tree.check(features)
        return cls(features, float(stored["intercept"]), tuple(trees))
