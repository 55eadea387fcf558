"""Scoring one row at a time, as a service does. All that a row does not change is done once."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from difflib import get_close_matches
from functools import lru_cache, partial
from itertools import filterfalse
from typing import Any

import numpy as np

from defcvr.data.encoder import CONSTANT, UNSEEN
from defcvr.data.io.inputs import FrameInput
from defcvr.data.logs.streams import reader_of
from defcvr.errors import DefcvrError
from defcvr.serving.members import Member
from defcvr.serving.predict import PredictSettings, answers, encoded_rows, reading_encoder
from defcvr.serving.predictor import Predictor
from defcvr.serving.row_reader import RowReader

Row = Mapping[str, Any]
_Term = Callable[[Sequence[int]], float]
_Question = tuple[PredictSettings, float | None, RowReader | None]

_LABEL = "The input"
_MOST_EXPONENT = 700.0
"""Beyond 709, `math.exp` raises an error."""


class RowScorer:
    """Gives the numbers of `predict.score`. Threads may share it: no call changes what it holds.

    A `question` is the `horizon`, `elapsed`, `click_time` and `as_of` of `PredictSettings`.
    """

    def __init__(self, model: Predictor) -> None:
        self.model = model
        self._logit = [self._term(member) for member in (*model.members, *model.level_now())]
        self._value = [self._term(member) for member in model.value]
        self._prepared = lru_cache(64)(self._prepare)

    def cvr(self, row: Row, click_time: str | None) -> float:
        return self._cvr(self._read(row, self._question(None, None, click_time, None))[0])

    def answers(self, row: Row, *question: Any) -> dict[str, float]:
        prepared = self._question(*question)
        codes, elapsed = self._read(row, prepared)
        found = answers(
            self.model,
            np.array([codes], np.int32),
            np.array([self._cvr(codes)]),
            np.exp([sum(term(codes) for term in self._value)]) if self._value else None,
            prepared[1],
            None if elapsed is None else np.array([elapsed]),
        )
        return {name: values.item() for name, values in found.items()}

    def _cvr(self, codes: Sequence[int]) -> float:
        logit = 0.0
        for term in self._logit:
            logit += term(codes)
        return 1 / (1 + math.exp(min(-logit, _MOST_EXPONENT)))

    def _term(self, member: Member) -> _Term:
        grown = self.model.grown_since(member)
        return partial(_as_known_to, member, grown) if grown else member.row_logit

    def _question(self, *question: Any) -> _Question:
        try:
            return self._prepared(*question)
        except TypeError:  # A list cannot be a key of the cache. The settings say what is wrong.
            return self._prepare(*question)

    def _prepare(self, horizon: Any, elapsed: Any, click_time: Any, as_of: Any) -> _Question:
        if isinstance(elapsed, int | float):
            raise DefcvrError(
                f"elapsed names the key that holds the days. Put 'age': {elapsed} in the row, and "
                "pass elapsed='age'."
            )
        model, settings = self.model, PredictSettings(horizon, elapsed, click_time, as_of)
        if as_of is None and not model.reads_click_time:
            settings = replace(settings, click_time=None)
        reach = settings.reach(model.curve.clock)
        if as_of is not None:
            return settings, reach, None
        reader = reader_of(settings.reading(model))
        keys = settings.elapsed, settings.click_time
        return settings, reach, RowReader(reading_encoder(model), reader, *keys)

    def _read(self, row: Row, question: _Question) -> tuple[list[int], float | None]:
        """The row's wide codes and, if it is asked for, its elapsed time."""
        settings, _, reader = question
        if type(row) is not dict and (not hasattr(row, "keys") or hasattr(row, "columns")):
            raise DefcvrError(
                f"One row is a dict of its columns' values, not {type(row).__name__}. For many "
                "rows, pass a table to predict."
            )
        if reader and (found := reader.read(row)):
            return found
        table = {key: [value] for key, value in dict(row).items()}
        try:
            self._require_features(FrameInput(table, _LABEL))
            [rows] = encoded_rows(self.model, table, settings, _LABEL)
        except UnicodeEncodeError as error:  # JSON can hold half of a character.
            raise DefcvrError(f"The text {error.object[:60]!a} is not valid Unicode.") from None
        return rows.codes[0].tolist(), None if rows.elapsed is None else rows.elapsed.item()

    def _require_features(self, row: FrameInput) -> None:
        features = [each.name for each in self.model.encoder.inputs if each != CONSTANT]
        for name in filterfalse(row.has, features):
            close = get_close_matches(name, {*row.names} - {*features}, n=1)
            hint = f"Rename '{close[0]}', or give" if close else "Give"
            raise DefcvrError(f"The row has no key '{name}'. {hint} it None if it has no value.")


def _as_known_to(member: Member, grown: Mapping[int, int], codes: Sequence[int]) -> float:
    known = [UNSEEN if code >= grown.get(at, math.inf) else code for at, code in enumerate(codes)]
    return member.row_logit(known)
