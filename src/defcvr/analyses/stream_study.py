"""`study=streaming`: the streaming methods on one log, each tuned on the pre-training period."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from defcvr.analyses.result import AnalysisResult
from defcvr.analyses.stream_scores import Row, overall, rates, step_rows
from defcvr.config import presets
from defcvr.config.settings import dotted, updated
from defcvr.config.spec import ComponentSpec
from defcvr.config.trial import Trial
from defcvr.data.dataset import Source
from defcvr.data.table import Floats
from defcvr.data.times import DAY
from defcvr.errors import DefcvrError, suggest
from defcvr.experiments import stream as loop
from defcvr.experiments.design import StudyConfig
from defcvr.experiments.inputs import inputs_of
from defcvr.experiments.stream_course import Course, StreamSettings, streamable
from defcvr.experiments.stream_tuning import TUNABLE, Choice, Rehearsal, checked_grid, left_open
from defcvr.methods.streaming.learner import Blueprint
from defcvr.metrics.jackknife import day_blocks, ratio_margin
from defcvr.metrics.scores import Scoring, log_losses
from defcvr.reports.page import Page
from defcvr.reports.tables import Estimate, ReportTable
from defcvr.system.files import write_texts
from defcvr.system.progress import progress
from defcvr.terminal import one_line

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_ENDS = ("pretrained", "oracle")
"""They close none of the gap and all of it."""
_USED = ("name", "methods", "variants", "seeds", "labels", "notes")
"""The settings under `study.` that apply to streams."""
_COLUMNS = {
    "Log loss": "test/log_loss",
    "AUC": "test/step_auc",
    "PR-AUC": "test/step_pr_auc",
    "Predicted / actual": "test/calibration_ratio",
    "Calibration error": "test/calibration_error",
}


@dataclass(frozen=True, repr=False)
class StreamStudy(AnalysisResult):
    """The methods side by side.

    Attributes:
        table: A row per method: its mean scores over the seeds, its `settings`, the tuning's
            `trials` and `val/log_loss`, and `test/gap_closed`:
            `(pretrained - own) / (pretrained - oracle)`.
        steps: A row per method, seed and step.
    """

    command = "compare"
    files: ClassVar = {"results.csv": "table", "steps.csv": "steps"}

    table: pa.Table
    steps: pa.Table
    labels: Mapping[str, str]
    notes: tuple[str, ...]
    inputs: tuple[Path, ...] = ()

    def verdict(self) -> str:
        rows = [row for row in self.table.to_pylist() if row["method"] != "oracle"]
        best = min(rows, key=lambda row: row["test/log_loss"])
        name, share = self._label(best["method"]), best["test/gap_closed"]
        if share is None:
            return f"{name} has the best log loss. The oracle gains nothing on the frozen model."
        return f"{name} has the best log loss, and closes {share:.0%} of the gap to the oracle."

    def summary(self) -> str:
        return "\n".join([*map(one_line, [self.verdict(), *self.notes]), "", self.scores().text()])

    def scores(self) -> ReportTable:
        rows = [
            [
                self._label(row["method"]),
                *(row.get(key) for key in _COLUMNS.values()),
                None
                if row["test/gap_closed"] is None
                else Estimate(row["test/gap_closed"], row["test/gap_closed_margin"] or None),
            ]
            for row in self.table.to_pylist()
        ]
        return ReportTable(
            ["Method", *_COLUMNS, "Gap closed"],
            rows,
            "Each step's clicks, scored before the step is learned",
            "AUC and PR-AUC are means over the steps, weighted by clicks. The gap is the log loss "
            "of the frozen model less the oracle's; ± is a 95% margin, from blocks of days.",
            dict.fromkeys(_COLUMNS, ".4f") | {"Predicted / actual": ".3f", "Gap closed": ".0%"},
        )

    def plot(self) -> "Figure":
        """Each method's gain on the frozen model, and its calibration, over time."""
        from defcvr.analyses.stream_plots import study_plot

        return study_plot(self.steps.filter(pc.field("seed") == 0), self.labels)

    def page(self) -> Page:
        page = Page("Streaming methods", self.notes[0])
        page.callout(self.verdict())
        page.table(self.scores())
        page.figure(self.plot(), "The steps whose clicks have final labels.")
        if rows := [row for row in self.table.to_pylist() if row["trials"]]:
            tuned = [[self._label(r["method"]), r["trials"], r["settings"]] for r in rows]
            caption = "Chosen on the pre-training period"
            page.table(ReportTable(["Method", "Trials", "Settings"], tuned, caption))
        page.bullets(self.notes[1:])
        return page

    def write_more(self, folder: Path) -> None:
        from defcvr.reports.plots import render

        table, figure = self.scores(), self.plot()
        write_texts(folder, {"table.md": table.markdown(), "table.tex": table.latex()})
        for kind in ("png", "pdf"):
            (folder / f"over_time.{kind}").write_bytes(render(figure, kind))

    def _label(self, name: str) -> str:
        return self.labels.get(name, name)


def stream_study(
    source: Source, config: Mapping[str, Any], folders: Sequence[Path] = ()
) -> StreamStudy:
    """Runs the study of a config like `conf/study/streaming.yaml`."""
    study = StudyConfig.of(config["study"])
    unused = [key for key in study.changed() if key.split(".")[1] not in _USED]
    unused += [key for key in (*presets.TRIAL_KEYS, "method", "workers") if config.get(key)]
    if unused := [*unused, *Scoring.of(config.get("metrics", {})).changed()]:
        raise DefcvrError(f"{unused[0]} does not apply to a study of streams. Leave it out.")
    protocol = config["protocols"].get(source.name) or config["protocols"]["other"]
    given = {name: value for name, value in config["stream"].items() if value is not None}
    settings = StreamSettings.of(protocol.get("stream", {}) | given)
    backbone = ComponentSpec.of("backbone", config.get("backbone") or protocol["backbone"])
    names = [_ENDS[0], *(name for name in study.methods if name not in _ENDS), _ENDS[1]]
    methods = {name: _method(name, study, folders) for name in names}
    grid = checked_grid(config["grid"], [method for method, _ in methods.values()], folders)

    log = streamable(source).open()
    course = Course.from_start(log, settings)
    if not course.timeline.settled[course.scored].any():
        raise DefcvrError(
            "A study needs clicks with final labels, and none comes after stream.start. Set that "
            "more than one window before the log ends."
        )
    rehearsal = Rehearsal(log, course, settings) if grid else None
    rows, steps, losses = [], [], {}
    with progress("Study", len(methods)) as advance:
        for name, (method, trial) in methods.items():
            choice = Choice(method, trial, {}, None)
            if rehearsal:
                idle = ["lr"] if name == _ENDS[0] else []  # The frozen model takes no step.
                axes = left_open(grid, [*dotted(study.variants.get(name, {})), *idle])
                choice = rehearsal.best(method, backbone, trial, axes)
            blueprint = course.blueprint(choice.method, backbone)
            trials = [replace(choice.trial, seed=seed) for seed in range(study.seeds)]
            metrics, own, losses[name] = _scored(course, blueprint, trials, settings.epochs)
            steps += [{"method": name} | row for row in own]
            tuning = {"val/log_loss": choice.loss, "trials": choice.tried, "settings": str(choice)}
            rows.append({"method": name} | metrics | tuning)
            advance()
    gaps = _gaps_closed(course, losses)
    table = pa.Table.from_pylist([row | gap for row, gap in zip(rows, gaps.values(), strict=True)])
    notes = (*course.describe(), *study.notes, *filter(None, [source.credit]))
    return StreamStudy(table, pa.Table.from_pylist(steps), study.labels, notes, inputs_of(source))


def _method(name: str, study: StudyConfig, folders: Sequence[Path]) -> tuple[ComponentSpec, Trial]:
    """A preset, with what `study.variants` sets for this name."""
    own = dotted(study.variants.get(name, {}))
    preset = own.pop("preset", name)
    if preset not in (known := presets.options("stream_method", folders)):
        raise DefcvrError(f"There is no streaming method '{preset}'. {suggest(preset, known)}")
    if other := [key for key in own if key not in TUNABLE and not key.startswith("method.")]:
        raise DefcvrError(
            f"study.variants.{name} cannot set '{other[0]}'. In a study of streams it takes a "
            f"preset, settings under method, and {', '.join(TUNABLE)}."
        )
    config = updated({"method": presets.read("stream_method", preset, folders)}, own)
    method = ComponentSpec.of("method", config.pop("method"))
    return method, Trial.of(config)


def _scored(
    course: Course, blueprint: Blueprint, trials: Sequence[Trial], epochs: int | None
) -> tuple[dict[str, float], list[Row], Floats]:
    """The trials' mean scores, each one's steps, and their mean loss on each scored click."""
    scores, steps, losses = [], [], []
    for trial in trials:
        run = loop.run(course, loop.pretrained(course, blueprint, [trial], epochs))
        own = step_rows(course, cvr := rates(run), run.entered)
        steps += [{"seed": trial.seed} | row for row in own]
        scores.append(overall(course, cvr, own))
        losses.append(log_losses(cvr, course.timeline.label[course.scored]))
    means = {name: fmean(each[name] for each in scores) for name in scores[0]}
    return means, steps, np.mean(losses, 0)


def _gaps_closed(
    course: Course, losses: Mapping[str, Floats]
) -> dict[str, dict[str, float | None]]:
    """None if there is no gap."""
    log, scored = course.timeline, course.scored
    final = log.settled[scored]
    weight = log.weight[scored][final]
    losses = {name: weight * own[final] for name, own in losses.items()}
    gap = losses[_ENDS[0]] - losses[_ENDS[1]]
    keys = "test/gap_closed", "test/gap_closed_margin"
    if gap.sum() <= 0:
        return {name: dict.fromkeys(keys) for name in losses}
    block = day_blocks(log.time[scored][final] / DAY, weight.astype(np.float64))
    shares = {
        name: ratio_margin(losses[_ENDS[0]] - own, gap, block) for name, own in losses.items()
    }
    return {name: dict(zip(keys, share, strict=True)) for name, share in shares.items()}
