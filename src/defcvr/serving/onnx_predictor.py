"""A `Predictor`'s formulas as nodes of an ONNX graph, in double precision."""

import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from functools import cache, cached_property
from typing import Any

import numpy as np

from defcvr.cohorts.clicks import still_converts
from defcvr.data.encoder import FIRST, MISSING, UNSEEN, Attribute, Categorical, Numeric
from defcvr.data.table import Floats
from defcvr.data.times import SECOND
from defcvr.serving.factors import Factors
from defcvr.serving.hazards import MOST_EFFECT, ProportionalHazards
from defcvr.serving.members import Additive, Member, Stored
from defcvr.serving.onnx_graph import ML_DOMAIN, Graph, Tensor
from defcvr.serving.onnx_trees import leaves_total
from defcvr.serving.predictor import Predictor
from defcvr.serving.trees import Trees
from defcvr.serving.vectors import FieldVectors

_LINEAR_BELOW = 1e-8
"""ONNX has no `expm1`. Here `x` and `1 - exp(-x)` are each right to about 8 digits."""


class OnnxPredictor:
    """Its methods are the predictor's, for the rows in the graph's inputs.

    Args:
        columns: The input for each of the encoder's inputs, by its name.
        click_time: Seconds since 1970 on the log's wall clock, or None.
    """

    def __init__(
        self,
        model: Predictor,
        graph: Graph,
        columns: Mapping[str, Tensor],
        click_time: Tensor | None,
    ) -> None:
        self._model, self._graph = model, graph
        self._columns, self._click_time = columns, click_time
        self._code = cache(self._encode)

    @cached_property
    def _members_logit(self) -> Tensor:
        return self._sum(self._model.members)

    def cvr(self, elapsed: Tensor | None = None) -> Any:
        shift = self._sum(self._model.level_now()) if elapsed is None else self._level(elapsed)
        return 1 / (1 + np.exp(-(self._members_logit + shift)))

    def conversion_value(self) -> Any:
        return np.exp(self._sum(self._model.value))

    def pending(self, elapsed: Tensor) -> Any:
        return still_converts(self.cvr(elapsed), self.arrived(elapsed))

    @cached_property
    def arrived(self) -> Callable[[Tensor], Any]:
        """Of the elapsed times. What does not depend on them is in the graph once."""
        delay, curve = self._model.delay, self._model.curve
        if delay is None:
            return lambda elapsed: _interpolated(elapsed, curve.times, np.array([curve.shares]))
        if isinstance(delay, ProportionalHazards):
            return self._hazards(delay)
        network = self._network(delay)
        return lambda elapsed: network(elapsed.astype(np.float32).column())

    def _encode(self, at: int) -> Tensor:
        """One column of the wide codes."""
        column = self._model.encoder.columns[at]
        if isinstance(column, Attribute):
            return self._code(column.of).look_up(np.array(column.codes, np.int64))
        if isinstance(column, Categorical):
            codes = _spellings(column)
            return self._graph.node(
                "LabelEncoder",
                [self._columns[column.name]],
                np.int64,
                domain=ML_DOMAIN,
                keys_strings=list(codes),
                values_int64s=list(codes.values()),
                default_int64=UNSEEN,
            )
        if isinstance(column, Numeric):
            values = self._columns[column.name]
            return (FIRST + values.count_at_or_below(column.edges)).where(np.isnan(values), MISSING)
        if self._click_time is None:
            return self._graph.full(MISSING)
        unknown = np.isnan(self._click_time)
        wall = (self._click_time.where(unknown, 0) * SECOND).astype(np.int64)
        return column.code(wall).where(unknown, MISSING)

    def _known_to(self, part: Stored) -> Callable[[int], Tensor]:
        grown = self._model.grown_since(part)

        def code(at: int) -> Tensor:
            codes = self._code(at)
            return codes.where(codes >= grown[at], UNSEEN) if at in grown else codes

        return code

    def _sum(self, members: Sequence[Member]) -> Tensor:
        return sum(map(self._logit, members), self._graph.full(0.0))

    def _logit(self, member: Any) -> Any:
        code = self._known_to(member)
        if isinstance(member, Additive):
            total: Any = member.intercept
            for (first, *others), table in member.tables.items():
                cell = code(first) * table.shape[1] + code(others[0]) if others else code(first)
                total = total + cell.look_up(table.astype(np.float32).ravel())
            return total
        if isinstance(member, Trees):
            return member.intercept + (leaves_total(member, code) if member.trees else 0)
        if isinstance(member, Factors):
            vectors = self._vectors(member.vectors, code)
            total = vectors.sum(1)
            return member.scale / 2 * (total * total - (vectors * vectors).sum(1)).sum(1)
        return member.scale * self._network(member)()

    def _vectors(self, vectors: FieldVectors, code: Callable[[int], Tensor]) -> Tensor:
        """`(rows, fields, width)`."""
        index = self._graph.stack([code(at) for at in vectors.columns]) + vectors.starts
        return index.look_up(vectors.table)

    def _network(self, network: Any) -> Callable[..., Tensor]:
        from defcvr.serving.onnx_networks import traced

        graph, own = self._graph, traced(network)
        codes = graph.stack([*map(self._known_to(network), network.columns)])
        return lambda *more: graph.call(own, [codes, *more], np.float32).astype(np.float64)

    def _hazards(self, delay: ProportionalHazards) -> Callable[[Tensor], Any]:
        pace: Any = self._graph.full(1.0).column()
        if delay.effects:
            effect: Any = self._vectors(delay.effects, self._known_to(delay)).sum(1)
            pace = np.exp(np.minimum(np.maximum(effect, -MOST_EFFECT), MOST_EFFECT))

        def share(cumulative: Any) -> Tensor:
            exponent = cumulative * pace
            return (1 - np.exp(-exponent)).where(exponent < _LINEAR_BELOW, exponent)

        whole = share(delay.cumulative(np.array([delay.maturity])))

        def arrived(elapsed: Any) -> Any:
            time = np.minimum(elapsed, delay.maturity)
            at = time.count_at_or_below(delay.edges[1:])
            within = (time - at.look_up(delay.edges)).column()
            cumulative = at.look_up(delay.at_edges) + at.look_up(delay.hazard) * within
            return (share(cumulative) / whole).sum(1) / delay.hazard.shape[1]

        return arrived

    def _level(self, elapsed: Tensor) -> Any:
        total, sizes = 0.0, self._model.encoder.sizes
        for track in self._model.level.tracks:
            if track.field is None:
                total += _interpolated(elapsed, track.ages, np.array(track.shifts))
            elif track.codes:
                rows = np.zeros(sizes[track.field], np.int64)
                rows[list(track.codes)] = range(1, len(track.codes) + 1)
                shifts = np.pad(track.shifts, ((1, 0), (0, 0)))
                row = self._code(track.field).look_up(rows)
                total += _interpolated(elapsed, track.ages, shifts, row)
        return total


def _interpolated(x: Any, knots: Sequence[float], values: Floats, row: Any = 0) -> Any:
    """`np.interp(x, knots, values[row])`."""
    widths = np.diff(knots, append=knots[-1])
    slopes = np.diff(values, append=values[:, -1:]) / np.where(widths > 0, widths, np.inf)
    x = np.minimum(np.maximum(x, knots[0]), knots[-1])
    at = x.count_at_or_below(knots[1:])
    cell, within = at + row * len(knots), x - at.look_up(np.array(knots, np.float64))
    return cell.look_up(values.ravel()) + cell.look_up(slopes.ravel()) * within


def _spellings(field: Categorical) -> dict[str, int]:
    """The code of each known text, and of the other spellings that reading takes for it."""
    codes = {}
    for known, code in field.codes_by_text.items():
        value = known or ""
        codes[value] = codes[unicodedata.normalize("NFD", value)] = code
        if re.fullmatch(r"0|-?[1-9][0-9]*", value):
            codes[f"{value}.0"] = code
        elif value in ("true", "false"):
            codes[value.title()] = codes[value.upper()] = code
    return codes
