"""What a model keeps of its training rows, for `explain` and `monitor`: totals, and never a row.

Models are shared, so each total is over one column, and a value with few rows has none of its own.
"""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from defcvr.data.curve import DelayCurve
from defcvr.data.dataset import Dataset
from defcvr.data.encoder import FIRST, MISSING, Attribute, Categorical, Encoder, Numeric
from defcvr.data.table import Codes, Floats, Index, Table, sums
from defcvr.data.weights import worth
from defcvr.errors import DefcvrError
from defcvr.serving.predictor import Predictor

WINDOWS = (1 / 24, 1 / 4, 1, 3, 7, 14, 28, 60, 90, 180, 365)
"""The attribution windows, in days, that advertising platforms offer."""
_MOST_ROWS = 200_000
"""Of all rows, and of the converted ones. A share of 1% is then known to within 0.05 points."""
_LEAST_ROWS = 20
"""No figure about one value rests on fewer rows, nor its delay on fewer conversions."""
_MOST_SINGLE, _MOST_SEGMENTS, _NUMBER_SEGMENTS = 100, 30, 4
"""The values with a share of their own, those with a delay too, and the parts of a number."""
_PRIOR = 2.0
"""In conversions: the pull of the log's delay curve on a segment's, at each age."""
_LATEST = 0.1
"""The share of the rows that `turnover` is measured on."""


@dataclass(frozen=True)
class Histogram:
    """`shares[i]` of the clicks have a code from `edges[i]` up to `edges[i + 1]`, evenly spread."""

    edges: Index
    shares: Floats

    @classmethod
    def of(cls, codes: Codes, weight: Floats | None, size: int, ordered: bool) -> "Histogram":
        """Past the most frequent values, which come first, the blocks of codes double in length."""
        edges = list(range(size + 1))
        if not ordered:
            rows = np.append(sums(codes, None, size)[FIRST:][:_MOST_SINGLE], 0)
            edges = edges[: FIRST + int(np.argmax(rows < _LEAST_ROWS)) + 1]
            while edges[-1] < size:
                stop = max(2 * edges[-1], edges[-1] + _LEAST_ROWS)
                edges.append(stop if stop + _LEAST_ROWS <= size else size)
        totals = np.add.reduceat(sums(codes, weight, size), edges[:-1])
        return cls(np.array(edges), totals / totals.sum())

    @classmethod
    def guessed(cls, size: int, ordered: bool) -> "Histogram":
        """Bins hold equal shares, and values follow Zipf's law."""
        shares = np.zeros(size)
        shares[FIRST:] = 1.0 if ordered else 1 / np.arange(1, size - FIRST + 1)
        shares[MISSING] = size == FIRST
        return cls(np.arange(size + 1), shares / shares.sum())

    def below(self, code: Any) -> Any:
        """The share of the clicks with a lower code."""
        return np.interp(code, self.edges, np.append(0, self.shares.cumsum()))

    def share(self, start: int, stop: int) -> float:
        return float(self.below(stop) - self.below(start))

    def code_at(self, rank: Floats) -> Codes:
        """The inverse of `below`, for ranks between 0 and 1."""
        upper = self.shares.cumsum()
        block = np.searchsorted(upper, np.clip(rank, 1e-12, upper[-1]))
        inside = (rank - upper[block]) / self.shares[block] + 1
        width = np.diff(self.edges)[block]
        return (self.edges[block] + np.clip(inside * width, 0, width - 1)).astype(np.int32)

    def parts(self, count: int) -> list[tuple[int, int]]:
        """For a number: at most `count` runs of its bins, of about equal shares."""
        low = self.below(FIRST)
        inner = self.code_at(low + (1 - low) * (np.arange(1, count) + 0.01) / count)
        return list(pairwise(np.unique([FIRST, *inner[inner > FIRST], self.edges[-1]]).tolist()))


@dataclass(frozen=True)
class SegmentDelay:
    """Of the clicks whose code in the input `field` is from `start` up to `stop`.

    Attributes:
        conversions: Those seen in training; None if `arrived` is a model's.
        arrived: The share of their conversions that has come by each of the `ages`, in days.
    """

    ages: list[float]
    field: int
    start: int
    stop: int
    conversions: int | None
    arrived: list[float]

    def curve(self, overall: DelayCurve) -> DelayCurve:
        return replace(overall, times=(0, *self.ages), shares=(0, *self.arrived))


@dataclass(frozen=True)
class Profile:
    """A model's training rows, in totals.

    Attributes:
        histograms: Of each column of the wide codes but the side features, by its position.
        turnover: For each input, the share of the latest clicks whose value no earlier click had.
        conversions: How many were seen; None for an older model, whose profile is guessed.
    """

    histograms: dict[int, Histogram]
    turnover: list[float]
    delays: list[SegmentDelay]
    conversions: int | None

    @classmethod
    def of(cls, model: Predictor) -> "Profile":
        encoder = model.encoder
        columns = {at: c for at, c in enumerate(encoder.columns) if not isinstance(c, Attribute)}
        if (stored := model.about.get("profile")) is None:
            guesses = {
                at: Histogram.guessed(column.size, not isinstance(column, Categorical))
                for at, column in columns.items()
            }
            # Where many values are rare, many are new.
            rare = [
                len(f.rare) / f.size if isinstance(f, Categorical) else 0.0 for f in encoder.inputs
            ]
            return cls(guesses, rare, [], None)
        try:
            histograms, times = {}, np.array(stored["ages"], float)
            for (at, column), (edges, shares) in zip(
                columns.items(), stored["shares"], strict=True
            ):
                edges = np.array(edges or range(len(shares) + 1), int)
                shares = np.array(shares, float)
                fits = edges[0] == 0 and edges[-1] <= column.size and len(edges) == len(shares) + 1
                if not (fits and (np.diff(edges) > 0).all() and shares.min() >= 0 < shares.max()):
                    raise ValueError
                histograms[at] = Histogram(edges, shares / shares.sum())
            delays = [SegmentDelay(times.tolist(), *each) for each in stored["delays"]]
            for each in delays:
                known = 0 < each.start < each.stop <= encoder.inputs[each.field].size
                if not known or np.array(each.arrived, float).shape != times.shape:
                    raise ValueError
            turnover = [float(stored["turnover"][at]) for at in range(len(encoder.inputs))]
            return cls(histograms, turnover, delays, int(stored["conversions"]))
        except (ValueError, LookupError, TypeError):
            raise DefcvrError(
                "The model's profile of its training rows is damaged. Restore it from a copy, or "
                "train it again."
            ) from None


def segments(encoder: Encoder, at: int, histogram: Histogram) -> list[tuple[int, int]]:
    """The runs of an input's codes that are worth a delay of their own."""
    if isinstance(encoder.inputs[at], Numeric):
        runs = histogram.parts(_NUMBER_SEGMENTS)
    else:
        single = histogram.edges[:-1][np.diff(histogram.edges) == 1][FIRST:]
        runs = [(code, code + 1) for code in single[:_MOST_SEGMENTS].tolist()]
    runs = [run for run in (*runs, (MISSING, MISSING + 1)) if histogram.share(*run) > 0]
    return runs if len(runs) > 1 else []


def ages(curve: DelayCurve) -> Floats:
    """Where a segment's delay is kept: at each window, and at each twentieth of all conversions."""
    tick, end = curve.clock.resolution, curve.times[-1]
    times = np.append(np.add(WINDOWS, tick), curve.quantile(np.arange(1, 20) / 20))
    if tick:
        times = np.floor(times / tick + 1e-3) * tick
    return np.append(np.unique(times[(times > 0) & (times < end - tick / 2)]), end)


def summarise(data: Dataset) -> dict[str, Any]:
    """The profile of the training rows, in JSON's types."""
    encoder, train = data.encoder, data.train
    every, seen = (
        train.take(rows[:: len(rows) // _MOST_ROWS + 1])
        for rows in (np.arange(len(train)), np.flatnonzero(~np.isnan(train.delay)))
    )
    codes = every.wide_codes()
    # The extras come last, whether or not the table has the side features.
    places = [*range(len(encoder.inputs)), *range(-len(encoder.extras), 0)]
    histograms = [
        Histogram.of(codes[:, at], every.weight, column.size, not isinstance(column, Categorical))
        for at, column in zip(places, (*encoder.inputs, *encoder.extras), strict=True)
    ]
    latest = every.elapsed <= np.quantile(every.elapsed, _LATEST, method="lower")
    return {
        "conversions": round(float(worth(replace(train, propensity=None)) @ train.converted)),
        "shares": [
            [h.edges.tolist() if h.edges[-1] > len(h.shares) else None, _rounded(h.shares)]
            for h in histograms
        ],
        "turnover": _rounded(
            [_turnover(codes[:, at], latest) for at in range(len(encoder.inputs))]
        ),
        "ages": ages(data.curve).tolist(),
        "delays": _delays(encoder, seen, histograms, data.curve) if len(seen) else [],
    }


def _turnover(codes: Codes, latest: np.ndarray) -> float:
    """Rare values count as new: most of them are."""
    known = np.bincount(codes[~latest], minlength=max(codes.max(), FIRST) + 1) > 0
    known[:FIRST] = np.arange(FIRST) == MISSING
    return float(1 - known[codes[latest]].mean())


def _delays(
    encoder: Encoder, seen: Table, histograms: list[Histogram], curve: DelayCurve
) -> list[list[Any]]:
    """The chain ladder of `estimate_curve`, for all of an input's segments at once."""
    times, half = ages(curve), curve.clock.resolution / 2
    arrival = np.searchsorted(times, seen.delay + half, side="right")
    followed = np.searchsorted(times, seen.elapsed + half + 1e-6, side="right")
    count = worth(replace(seen, propensity=None))
    weight = (arrival < followed) * count
    shares, size = curve.arrived(times), len(times) + 1
    usual = shares[:-1] / np.maximum(shares[1:], 1e-12)
    found, codes = [], seen.codes()
    for at in range(len(encoder.inputs)):
        runs, code = segments(encoder, at, histograms[at]), codes[:, at]
        segment = np.full(encoder.inputs[at].size, len(runs))
        for number, (start, stop) in enumerate(runs):
            segment[start:stop] = number
        fresh, gone = (
            sums(segment[code] * size + place, weight, (len(runs) + 1) * size).reshape(-1, size)
            for place in (arrival, followed)
        )
        known = (fresh - gone).cumsum(1)[:, 1:-1]
        ratios = (known - fresh[:, 1:-1] + _PRIOR * usual) / (known + _PRIOR)
        arrived = np.cumprod(ratios[:, ::-1], 1)[:, ::-1]
        rows, counts = (sums(segment[code], each, len(runs)) for each in (None, count))
        for number, run in enumerate(runs):
            if rows[number] >= _LEAST_ROWS:
                found.append([at, *run, round(counts[number]), _rounded([*arrived[number], 1])])
    return found


def _rounded(values: Any) -> list[float]:
    return [float(f"{value:.4g}") for value in values]
