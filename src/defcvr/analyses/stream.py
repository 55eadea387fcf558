"""One method on a stream, from its start or from where a stored one stands."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from defcvr.analyses.result import AnalysisResult
from defcvr.analyses.stored import open_as_trained
from defcvr.analyses.stream_scores import overall, rates, step_rows
from defcvr.config import presets
from defcvr.config.spec import ComponentSpec
from defcvr.data.dataset import Source
from defcvr.data.table import Floats
from defcvr.experiments import stream as loop
from defcvr.experiments.inputs import inputs_of
from defcvr.experiments.jobs import PREDICTIONS_FILE
from defcvr.experiments.stream_course import Course, StreamSettings, state_of, streamable
from defcvr.experiments.stream_tuning import Rehearsal, checked_grid, left_open
from defcvr.methods.streaming.learner import Learner
from defcvr.reports.page import Page
from defcvr.reports.tables import ReportTable
from defcvr.serving import storage
from defcvr.serving.predictor import Predictor
from defcvr.terminal import one_line

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, repr=False)
class Stream(AnalysisResult):
    """What a stream did.

    Attributes:
        until: The time up to which it has learned.
        table: A row for each step of this run.
        predictions: Each click's key, time, `step`, final `label` if it has one, and `cvr`.
        model: After the last step. It serves predictions, and the stream can go on from it.
    """

    command = "stream"
    files: ClassVar = {"results.csv": "table", "metrics.json": "metrics"}

    method: str
    until: str
    table: pa.Table
    metrics: dict[str, float]
    predictions: pa.Table
    model: Predictor
    notes: tuple[str, ...]
    inputs: tuple[Path, ...] = ()

    def verdict(self) -> str:
        learned = f"{self.method} has learned up to {self.until}."
        if not len(self.table):
            return learned
        if "test/log_loss" not in self.metrics:
            return f"{learned} No click of these steps has a final label yet, so none is scored."
        clicks, loss = sum(self.table["test/clicks"].to_pylist()), self.metrics["test/log_loss"]
        return (
            f"{learned} Its log loss on the {clicks:,.0f} clicks with final labels is {loss:.4f}."
        )

    def summary(self) -> str:
        return "\n".join([*map(one_line, [self.verdict(), *self.notes]), "", self._scores().text()])

    def plot(self) -> "Figure":
        """The predicted rate and the log loss over time."""
        from defcvr.analyses.stream_plots import stream_plot

        return stream_plot(self.table)

    def page(self) -> Page:
        page = Page(f"A stream with {self.method}", self.notes[0])
        page.callout(self.verdict())
        page.bullets(self.notes[1:])
        if len(self.table):
            page.figure(self.plot(), "Each click is scored before anything of its step is learned.")
        page.table(self._scores())
        return page

    def _scores(self) -> ReportTable:
        return ReportTable([self.method, "value"], [[*pair] for pair in self.metrics.items()])

    def write_more(self, folder: Path) -> None:
        storage.save(self.model, folder / "model")
        pq.write_table(self.predictions, folder / PREDICTIONS_FILE)


def stream(source: Source, config: Mapping[str, Any], folders: Sequence[Path] = ()) -> Stream:
    """Tunes, pre-trains and streams the method of a config like `conf/stream.yaml`."""
    settings, trial = StreamSettings.of(config["stream"]), presets.trial_of(config)
    method, backbone = (ComponentSpec.of(group, config[group]) for group in ("method", "backbone"))
    name = config["choices"]["stream_method"]
    usual = presets.read("stream_method", name, folders)
    given = [f"method.{key}" for key, value in method.arguments.items() if value != usual.get(key)]
    grid = left_open(checked_grid(config["grid"], [method], folders), given)
    log = streamable(source).open()
    course, notes = Course.from_start(log, settings), []
    if grid:
        choice = Rehearsal(log, course, settings).best(method, backbone, trial, grid)
        method, trial = choice.method, choice.trial
        notes.append(f"Tuned on the pre-training period: {choice}.")
    learner = loop.pretrained(course, course.blueprint(method, backbone), [trial], settings.epochs)
    return _streamed(name, course, learner, notes)


def continue_stream(model: Predictor, source: Source, given: Collection[str] = ()) -> Stream:
    """Learns what a newer export adds. It is read as before, but for the settings `given`."""
    state_of(model)
    log = open_as_trained(model, streamable(source, rates=False), given)
    course = Course.after(model, log)
    return _streamed(model.about["method"], course, loop.resumed(course, model), [])


def _streamed(name: str, course: Course, learner: Learner, notes: list[str]) -> Stream:
    run = loop.run(course, learner, keep_state=True)
    cvr, said = rates(run), (*course.describe(), *notes)
    steps = step_rows(course, cvr, run.entered)
    return Stream(
        name,
        course.grid.spell(course.stop),
        pa.Table.from_pylist(steps),
        overall(course, cvr, steps),
        _predictions(course, cvr),
        loop.predictor(course, run, {"method": name, "notes": list(said)}),
        said,
        inputs_of(course.log.source),
    )


def _predictions(course: Course, cvr: Floats) -> pa.Table:
    """In the log's own order."""
    log, events, schedule = course.timeline, course.log.events, course.schedule
    order = np.argsort(log.rows[course.scored])
    clicks = course.scored.start + order
    pieces = events.batches(log.rows[clicks])
    table = pa.concat_tables(pa.table(events.identity(*each, features=False)) for each in pieces)
    added = {
        "step": pa.array((log.time[clicks] - schedule.start) // schedule.step),
        "label": pa.array(log.label[clicks].astype(np.int8), mask=~log.settled[clicks]),
        "cvr": pa.array(cvr[order]),
    }
    own = {f"input_{n}" if n in added else n: table[n] for n in table.column_names}
    return pa.table(own | added)
