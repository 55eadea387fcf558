"""Scoring on Spark's executors. Each task restores the model, and scores as `predict` does."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa

from defcvr.data.distributed.engine import Batches, gathered
from defcvr.data.distributed.spark import SparkEngine, SparkInput, short_errors
from defcvr.data.io.inputs import Input, flattened, joined
from defcvr.data.io.opening import open_files
from defcvr.data.io.writing import conformed, without_clashes
from defcvr.data.logs.streams import reader_of
from defcvr.data.table import Floats
from defcvr.errors import DefcvrError
from defcvr.serving import storage
from defcvr.serving.predict import PredictSettings, ScoringSummary, beside, score, scored
from defcvr.serving.predictor import Predictor

_SUMMARY = "defcvr_summary"
_FORMATS = {".parquet": "parquet", ".pq": "parquet", ".csv": "csv"}
_CSV = {
    "header": "true",
    "escape": '"',
    "ignoreLeadingWhiteSpace": "false",
    "ignoreTrailingWhiteSpace": "false",
    "timestampFormat": "yyyy-MM-dd HH:mm:ss.SSSSSSXXX",
    "timestampNTZFormat": "yyyy-MM-dd HH:mm:ss.SSSSSS",
}
"""Cells pass through unchanged. By default Spark trims them, and cuts times to milliseconds."""


@short_errors()
def with_scores(model: Predictor, frame: Any, settings: PredictSettings) -> Any:
    """The DataFrame with `cvr` and the other answers. It is lazy, but its columns are checked."""
    rows = SparkInput(frame, "The table")
    if twice := [name for name in rows.names if rows.names.count(name) > 1]:
        raise DefcvrError(f"The table has two columns '{twice[0]}'. Drop or rename one.")
    times = [name for name in (settings.click_time, model.encoder.time_column) if name]
    if not settings.reading(model).get("timezone") and (zone := rows.zone(times)):
        settings = replace(settings, dataset=settings.dataset | {"timezone": zone})
    answers = score(model, rows.empty([(name,) for name in rows.names]), settings)
    names, stored = without_clashes(rows.names, answers), storage.dump(model)

    def convert(batches: Batches) -> Batches:
        own = storage.restore(*stored)
        for batch in gathered(batches):
            yield beside(batch, score(own, batch, settings))

    from pyspark.sql.types import DoubleType, StructField, StructType

    added = [StructField(name, DoubleType()) for name in answers]
    return rows.mapped(rows.names, convert, StructType([*frame.toDF(*names).schema, *added]))


@short_errors()
def write_scores(
    model: Predictor, source: str, output: str, settings: PredictSettings
) -> ScoringSummary:
    """Scores files, and has Spark write them to a new folder of parts."""
    if not (kind := _FORMATS.get(Path(output).suffix.lower())):
        raise DefcvrError(f"With engine=spark, {output} is a folder named *.parquet or *.csv.")
    if Path(output).exists():
        raise DefcvrError(f"{output} exists, and is not overwritten. Choose another output.")
    features = [each.name for each in model.encoder.inputs]
    inputs = open_files(source, features, reader_of(settings.reading(model)).options)

    def written(rows: pa.RecordBatch, scores: Mapping[str, Floats]) -> pa.RecordBatch:
        batch = beside(rows, scores)
        return joined(flattened(pa.table(batch))) if kind == "csv" else batch

    first = written(*next(scored(model, inputs[0], settings, ScoringSummary())))
    engine, stored = SparkEngine(), storage.dump(model)
    schema = engine.supported(first.schema).append(pa.field(_SUMMARY, pa.string()))

    def convert(number: int, part: Input) -> Batches:
        summary = ScoringSummary()
        for rows, scores in scored(storage.restore(*stored), part, settings, summary):
            batch = written(rows, scores).append_column(_SUMMARY, pa.nulls(len(rows), pa.string()))
            yield conformed(batch, schema)
        yield pa.RecordBatch.from_pylist([{_SUMMARY: json.dumps(vars(summary))}], schema)

    from pyspark.sql import Observation, functions

    frame, seen = engine.mapped(inputs, (), convert, schema), Observation()
    summaries = functions.to_json(functions.collect_list(_SUMMARY))  # Spark 4.0 returns no list.
    frame = frame.observe(seen, summaries.alias(_SUMMARY))
    writer = frame.filter(frame[_SUMMARY].isNull()).drop(_SUMMARY).write.format(kind)
    try:
        writer.options(**_CSV).save(output)
    except Exception:
        with suppress(OSError):  # Spark leaves an empty folder, which would block the next try.
            Path(output).rmdir()
        raise
    total = ScoringSummary()
    for text in json.loads(seen.get[_SUMMARY]):
        total.include(ScoringSummary(**json.loads(text)))
    return total
