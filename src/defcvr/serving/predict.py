"""Scoring files and frames with a model, a batch at a time."""

from collections import Counter
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pyarrow as pa

from defcvr.config.settings import Settings, accepted_by, checked
from defcvr.data.encoder import MISSING, UNSEEN, Encoder
from defcvr.data.io.writing import without_clashes, writing
from defcvr.data.logs import LogSource, streams
from defcvr.data.logs.settings import as_setting
from defcvr.data.table import Clock, Codes, Floats
from defcvr.data.times import DAY, duration, in_words
from defcvr.errors import DefcvrError, counted
from defcvr.serving.predictor import Predictor


@dataclass
class PredictSettings(Settings):
    """What is asked about each row besides `cvr`; docs/predict.md describes these settings.

    Attributes:
        dataset: How the input spells its values, where that differs from the training data.
    """

    horizon: Annotated[str | None, accepted_by(duration)] = None
    elapsed: str | None = None
    click_time: str | None = None
    as_of: str | None = None
    dataset: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.horizon, self.as_of = map(as_setting, (self.horizon, self.as_of))
        super().__post_init__()
        given = {name: value for name, value in self.dataset.items() if value is not None}
        self.dataset = checked(LogSource, given, LogSource.prefix)
        if self.elapsed and self.click_time:
            raise DefcvrError("Set either elapsed or click_time, not both.")
        if self.as_of and not self.click_time:
            raise DefcvrError("as_of needs click_time: the column that the time is counted from.")

    def reading(self, model: Predictor) -> dict[str, Any]:
        return model.about.get("reading", {}) | self.dataset

    def reach(self, clock: Clock) -> float | None:
        """The elapsed time by which every delay up to and including the horizon has shown."""
        if self.horizon is None:
            return None
        length, tick = duration(self.horizon), round(clock.resolution * DAY)
        length = length // tick * tick if tick else length
        if length / DAY > clock.window:
            raise DefcvrError(
                f"horizon={self.horizon} is longer than the model's window of "
                f"{in_words(clock.window * DAY)}. Train with a longer dataset.window."
            )
        return (length + tick) / DAY


@dataclass
class ScoringSummary:
    """What was scored.

    Attributes:
        unseen: Per column, the rows whose value training never met.
        time_column: Where the click times were sought, if the model reads them.
        timed: The rows that had one.
    """

    rows: int = 0
    unseen: Counter[str] = field(default_factory=Counter)
    blank_rows: int = 0
    time_column: str | None = None
    timed: int = 0

    def include(self, other: "ScoringSummary") -> None:
        self.rows, self.timed = self.rows + other.rows, self.timed + other.timed
        self.blank_rows, self.time_column = self.blank_rows + other.blank_rows, other.time_column
        self.unseen.update(other.unseen)

    def sentences(self) -> list[str]:
        shares = [
            f"{name} {count / self.rows:.1%} ({count:,})"
            for name, count in self.unseen.most_common()
            if count
        ]
        lines = [
            f"Scored {counted(self.rows, 'row')}.",
            f"Values unseen in training: {', '.join(shares) or 'none'}.",
        ]
        if self.time_column and self.timed:
            rest = counted(self.rows - self.timed, "row")
            lacking = f"; scored {rest} without one" if self.timed < self.rows else ""
            lines.append(f"Used the time of the click in '{self.time_column}'{lacking}.")
        elif self.time_column:
            lines.append(
                f"Found no click times in '{self.time_column}', so the hour and the weekday are "
                "left out. If another column holds them, set click_time."
            )
        if self.blank_rows:
            lines.append(f"Skipped {counted(self.blank_rows, 'blank row')}.")
        return lines


def reading_encoder(model: Predictor) -> Encoder:
    """Times that are not needed must not be refused."""
    return model.encoder if model.reads_click_time else replace(model.encoder, time_column=None)


def encoded_rows(
    model: Predictor, source: Any, settings: PredictSettings, label: str = "The table"
) -> Iterator[streams.EncodedRows]:
    time, click_time = settings.click_time, None
    if model.reads_click_time:
        time, click_time = None if settings.as_of is None else time, time
    return streams.read(
        source,
        reading_encoder(model),
        settings.reading(model),
        number=settings.elapsed,
        time=time,
        as_of=settings.as_of,
        click_time=click_time,
        resolution=model.curve.clock.resolution,
        label=label,
    )


def answers(
    model: Predictor,
    codes: Codes,
    cvr: Floats,
    value: Floats | None,
    reach: float | None,
    elapsed: Floats | None,
) -> dict[str, Floats]:
    """`cvr`, and whatever follows from the conversions' `value`, the `reach` and `elapsed`."""
    scores = {"cvr": cvr}
    if value is not None:
        scores["expected_value"] = cvr * value
    if reach is not None:
        scores["cvr_horizon"] = cvr * model.arrived(codes, np.full(len(codes), reach))
    if elapsed is not None:
        unknown = np.isnan(elapsed)
        elapsed = np.where(unknown, 0, elapsed)
        pending = model.pending(codes, elapsed, model.cvr(codes, elapsed))
        scores["cvr_pending"] = np.where(unknown, np.nan, pending)
    return scores


def scored(
    model: Predictor, source: Any, settings: PredictSettings, summary: ScoringSummary
) -> Iterator[tuple[pa.RecordBatch, dict[str, Floats]]]:
    """The `EncodedRows.rows` of each batch, and their scores. It adds to the `summary`."""
    reach = settings.reach(model.curve.clock)
    if model.reads_click_time:
        summary.time_column = settings.click_time or model.encoder.time_column
    for batch in encoded_rows(model, source, settings):
        codes = batch.codes
        value = model.conversion_value(codes) if model.value else None
        scores = answers(model, codes, model.cvr(codes), value, reach, batch.elapsed)
        summary.rows, summary.blank_rows = summary.rows + len(codes), batch.blank_rows
        if summary.time_column:  # The last column is a cycle's.
            summary.timed += int(np.count_nonzero(codes[:, -1] != MISSING))
        for column, values in zip(model.encoder.inputs, codes.T, strict=False):
            summary.unseen[column.name] += int(np.count_nonzero(values == UNSEEN))
        yield batch.rows, scores


def score(model: Predictor, source: Any, settings: PredictSettings) -> dict[str, Floats]:
    """`cvr` and the other answers for each row of a frame, file, folder or glob."""
    parts = [scores for _, scores in scored(model, source, settings, ScoringSummary())]
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def write_scores(
    model: Predictor, source: str | Path, output: Path, settings: PredictSettings
) -> ScoringSummary:
    """Writes the rows of `source` beside their scores, while the next ones are being scored."""
    summary, written = ScoringSummary(), None
    with writing(output, [source]) as write, ThreadPoolExecutor(1) as pool:
        for rows, scores in scored(model, source, settings, summary):
            if written:
                written.result()
            written = pool.submit(write, beside(rows, scores))
        if written:
            written.result()
    return summary


def beside(rows: pa.RecordBatch, scores: Mapping[str, Floats]) -> pa.RecordBatch:
    names = without_clashes(rows.schema.names, scores)
    added = [pa.array(values, from_pandas=True) for values in scores.values()]
    return pa.record_batch([*rows.columns, *added], names=[*names, *scores])
