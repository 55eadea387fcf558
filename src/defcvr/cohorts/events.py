"""The search for the likeliest event, such as a step or a shock, given all that a fit holds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from defcvr.cohorts.priors import SCALES, Events, log_bayes_factor, size_evidence
from defcvr.data.table import Floats, Index

_VERSIONS = 16
"""The likeliest versions of an event that are averaged."""


@dataclass(frozen=True)
class Event:
    """One event of each segment, as its likeliest versions: arrays are `(segments, versions)`.

    Attributes:
        kind: A position in the list of `Events`.
        span: Where it starts and stops among all axes' values.
        chance: That this version is what happened.
        variance: Of a normal prior that shrinks the amount as the doubt about the event does.
        size: The number of all axes' values.
    """

    kind: Index
    span: tuple[Index, Index]
    chance: Floats
    variance: Floats
    size: int

    @cached_property
    def columns(self) -> Floats:
        """`(segments, size, versions)`: the root of the covariance that the event adds."""
        place, (start, stop) = np.arange(self.size)[:, None], self.span
        inside = (place >= start[:, None]) & (place < stop[:, None])
        return np.where(inside, np.sqrt(self.variance)[:, None], 0.0)


class EventSearch:
    """All events of the given kinds that may have happened.

    Args:
        axes: Where each axis stands among the values.
    """

    def __init__(self, kinds: Sequence[Events], axes: Mapping[str, slice]) -> None:
        self._kind = kind = np.concatenate([np.full(len(k.odds), at) for at, k in enumerate(kinds)])
        self._start = np.concatenate([k.start + axes[k.axis].start for k in kinds])
        self._stop = np.concatenate([k.stop + axes[k.axis].start for k in kinds])
        self._odds = np.log(np.concatenate([k.odds for k in kinds]))
        self._size = np.array([k.size for k in kinds])[kind]
        self._below = np.array([k.below for k in kinds])[kind]
        self._axes = [at for axis, at in axes.items() if any(k.axis == axis for k in kinds)]

    def likeliest(self, information: Floats, score: Floats, segments: Index) -> Event:
        """From `M` and `r` of all segments. Only the given ones get a chance above 0."""
        count, values = score.shape
        score, information = self._totals(score[segments], information, segments)
        belief = self._odds + log_bayes_factor(score, information, self._size)
        belief[score >= self._below * np.maximum(information, 1e-9)] = -1e3
        best = np.argpartition(-belief, min(_VERSIONS, len(self._odds)) - 1)[:, :_VERSIONS]
        row = np.arange(len(segments))[:, None]
        best = best[row, np.argsort(-belief[row, best])]
        belief, information, score = (x[row, best] for x in (belief, information, score))
        odds, size = self._odds[best], self._size[best]
        some = np.logaddexp.reduce(belief, 1, keepdims=True)
        total = np.logaddexp(0, some)
        # With one size for all versions, they share the amount as they share the chance.
        shares = np.exp(odds + size_evidence(score, information, size) - some)
        slab = (shares * (SCALES[:, None, None] * size) ** 2).sum((0, 2))[:, None]
        which, (chance, variance) = (
            np.zeros((count, best.shape[1]), np.intp),
            np.zeros((2, count, best.shape[1])),
        )
        which[segments], chance[segments] = best, np.exp(belief - total)
        variance[segments] = chance[segments] / (
            1 / slab + np.exp(-total) * np.maximum(information, 0)
        )
        span = self._start[which], self._stop[which]
        return Event(self._kind[which], span, chance, variance, values)

    def _totals(self, score: Floats, information: Floats, segments: Index) -> tuple[Floats, Floats]:
        """Of each event's span, from running sums."""
        size = score.shape[1] + 1
        scores, summed = np.zeros((len(score), size)), np.zeros((len(score), size, size))
        score.cumsum(1, out=scores[:, 1:])
        for axis in self._axes:
            # No event leaves its axis, so the entries between two axes can stay 0.
            block = information[segments, axis, axis].cumsum(2).cumsum(1)
            after = slice(axis.start + 1, axis.stop + 1)
            summed[:, after, after] = block + summed[:, axis.start, axis.start, None, None]
            summed[:, axis.start, after] = summed[:, axis.start, axis.start, None]
        start, stop, flat = self._start, self._stop, summed.reshape(len(score), -1)
        first, across, last = (
            flat.take(a * size + b, 1) for a, b in ((start, start), (start, stop), (stop, stop))
        )
        return scores.take(stop, 1) - scores.take(start, 1), last - 2 * across + first
