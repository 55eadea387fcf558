"""Fits, sweeps and a whole table, against the plain loop."""

import csv
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np

from benchmarks.inputs import yahoo_format
from benchmarks.plain import Epoch, plain_fit
from benchmarks.timing import defcvr, python, timed
from defcvr.config import presets
from defcvr.config.recipe import Recipe
from defcvr.config.trainer import TrainerConfig
from defcvr.config.trial import Trial
from defcvr.data.dataset import Dataset, Source
from defcvr.data.logs import SyntheticLogSource
from defcvr.data.ratings import CoatSource, YahooSource
from defcvr.data.table import Floats
from defcvr.estimators import Fit, FitContext, fit
from defcvr.metrics.scores import log_losses, pooled_scores
from defcvr.reports.tables import ReportTable

_MLP_METHODS = ("mlp", "dfm_exp", "dfm_weibull", "dfm_ln")
_PAPER_LR = 0.01
"""The lowest of the paper's grid, and the best of them for small batches."""
_LOG_ROWS = 100_000
_SAME_QUALITY = 1.001
"""The loop has caught up once its validation log loss is within 0.1% of ours."""


class Case(NamedTuple):
    method: str
    data: str
    batch: int
    epochs: int


_AS_COMMAND = (Case("ipsdef", "Coat", 128, 30), Case("ipsdef", "Yahoo's size", 256, 5))
_SWEEPS = (
    *_AS_COMMAND,
    Case("ipsdef", "Yahoo's size", 4096, 10),
    Case("mf", "Coat", 128, 30),
    Case("drjldef", "Coat", 128, 30),
    Case("logreg_dfm", "log", 256, 10),
)
_FITS = (
    *_SWEEPS,
    Case("mf", "Yahoo's size", 256, 5),
    Case("drjldef", "Yahoo's size", 256, 5),
    Case("drjldef", "Yahoo's size", 1024, 5),
    Case("logreg_dfm", "log", 4096, 30),
)
_EQUAL_BATCH = ["loop, s", "ours, s", "equal-batch ratio", "loop's loss", "our loss"]
_EQUAL_QUALITY = [
    "loop until as good, s",
    "our defaults, s",
    "equal-quality ratio",
    "loop's loss then",
    "defaults' loss",
]
_METHOD = (
    "Log losses are on test rows. At equal batch, both sides run all the epochs and are scored on "
    "their last weights. To equal quality, ours has its default batch size and stopping, and the "
    "loop stops at the first epoch that validates within 0.1% of that, or else at its best. The "
    "loop's validation is not timed. All data but Coat are synthetic."
)


@dataclass
class _Data:
    source: Source
    arguments: list[str]

    @cached_property
    def loaded(self) -> Dataset:
        return self.source.load(0)

    def test_loss(self, cvr: Floats) -> float:
        assert self.loaded.test is not None
        return float(log_losses(cvr, self.loaded.test.label).mean())


@dataclass
class _Race:
    """The product against the loop, in one case."""

    case: Case
    data: _Data

    def in_python(self, equal: list[Trial], usual: list[Trial]) -> list[float]:
        """The columns of both comparisons. Of several trials, the loop runs only the best."""
        training = TrainerConfig(
            batch_size=self.case.batch, max_epochs=self.case.epochs, stopping="none"
        )
        ours, best, loss = self._ours(equal, training)
        default_seconds, default, default_loss = self._ours(usual, TrainerConfig())
        # A fresh copy of the data, so that each side pays for the delay curve.
        recipe, data = presets.load(self.case.method), replace(self.data.loaded)
        history = plain_fit(recipe, data, best.trial, self.case.batch, self.case.epochs)
        last, caught_up = history[-1], _first_as_good(history, default.score)
        loop, until = len(equal) * last.seconds, len(equal) * caught_up.seconds
        return [
            *(loop, ours, loop / ours, self.data.test_loss(last.cvr), loss),
            *(until, default_seconds, until / default_seconds),
            *(self.data.test_loss(caught_up.cvr), default_loss),
        ]

    def _ours(self, trials: list[Trial], training: TrainerConfig) -> tuple[float, Fit, float]:
        """The time, the trial that validates best, and its test log loss."""
        recipe, data = presets.load(self.case.method), replace(self.data.loaded)
        seconds, fits = timed(lambda: fit(recipe, data, trials, FitContext(training)))
        best = min(fits, key=lambda one: one.score)
        assert data.test is not None
        return seconds, best, self.data.test_loss(data.test.apply(best.model.cvr))

    def as_command(self, folder: Path, setting: str) -> float:
        equal = [f"batch_size={self.case.batch}", f"max_epochs={self.case.epochs}", "stopping=none"]
        own = [f"method={self.case.method}", *self.data.arguments, *(f"trainer.{s}" for s in equal)]
        return defcvr("train", *own, setting, f"hydra.run.dir={folder}").seconds


def _races(scratch: Path, cases: Iterable[Case]) -> list[_Race]:
    folder = yahoo_format(scratch / "yahoo")
    sets = {
        "Coat": _Data(CoatSource(), ["dataset=coat"]),
        "Yahoo's size": _Data(
            YahooSource(path=str(folder)), ["dataset=yahoo", f"dataset.path={folder}"]
        ),
        "log": _Data(
            SyntheticLogSource(rows=_LOG_ROWS),
            ["dataset=synthetic_log", f"dataset.rows={_LOG_ROWS}"],
        ),
    }
    warm_up = _Race(Case("ipsdef", "Coat", 1024, 1), sets["Coat"])
    warm_up.in_python([Trial()], [Trial()])  # So that no first call is timed.
    return [_Race(case, sets[case.data]) for case in cases]


def _first_as_good(history: list[Epoch], score: float) -> Epoch:
    best = min(history, key=lambda epoch: epoch.score)
    return next((epoch for epoch in history if epoch.score <= score * _SAME_QUALITY), best)


def single_fits(scratch: Path) -> Iterator[ReportTable]:
    races = _races(scratch, _FITS)
    rows = [race.in_python([Trial(lr=_PAPER_LR)], [Trial()]) for race in races]
    yield _in_python("One fit", races, rows, _METHOD)
    chosen = [
        (race, row) for race, row in zip(races, rows, strict=True) if race.case in _AS_COMMAND
    ]
    yield _as_commands("One fit", chosen, scratch, f"lr={_PAPER_LR}")


def sweeps(scratch: Path) -> Iterator[ReportTable]:
    axes = presets.read("grid", "standard").values()
    grid = [Trial(0, lr, decay) for lr, decay in product(*axes)]
    races, what = _races(scratch, _SWEEPS), f"A sweep of {len(grid)} trials"
    rows = [race.in_python(grid, grid) for race in races]
    note = (
        f"{_METHOD} The loop's times are extrapolated: it ran only the setting that our "
        f"equal-batch sweep found best, and they are multiplied by {len(grid)}."
    )
    yield _in_python(what, races, rows, note)
    yield _as_commands(what, zip(races, rows, strict=True), scratch, "grid=standard")


def _in_python(what: str, races: list[_Race], rows: list[list[float]], note: str) -> ReportTable:
    table = [[*race.case, *row] for race, row in zip(races, rows, strict=True)]
    columns = [*Case._fields, *_EQUAL_BATCH, *_EQUAL_QUALITY]
    return ReportTable(columns, table, f"{what}, in Python", note)


def _as_commands(
    what: str, results: Iterable[tuple[_Race, list[float]]], scratch: Path, setting: str
) -> ReportTable:
    start, rows = python("-c", "import torch; torch.optim.Adam([torch.zeros(1)])").seconds, []
    for number, (race, (loop, *_)) in enumerate(results):
        ours = race.as_command(scratch / str(number), setting)
        rows.append([*race.case, start + loop, ours, (start + loop) / ours])
    return ReportTable(
        [*Case._fields, "loop, s", "command, s", "equal-batch ratio"],
        rows,
        f"{what}, as a whole command",
        f"The loop's time is the one above, plus {start:.1f} s for a new process to import torch "
        "and make an optimiser. The command also reads the data, scores, and writes its folders.",
    )


def table1(scratch: Path) -> Iterator[ReportTable]:
    # The plain loop's split, measure and models.
    alike = ["grid=standard", "dataset.validation_share=0.1", "study.select=val/log_loss"]
    alike += [f"study.variants.{name}.backbone=mlp" for name in _MLP_METHODS]
    study = defcvr("compare", "study=table1", *alike, f"hydra.run.dir={scratch}/table1").seconds
    methods = presets.read("study", "table1")["study"]["methods"]
    data, bare = CoatSource(side_features=False).load(0), []
    for name in methods:
        config = presets.compose(name)
        if "biases" in config["backbone"]:
            config["backbone"]["biases"] = False
        bare.append(config)
    trial = Trial(lr=_PAPER_LR, weight_decay=1e-4, factor_penalty=1)
    fits = [plain_fit(Recipe.of(config), data, trial, 128, 30)[-1] for config in bare]
    seconds = sum(one.seconds for one in fits)
    assert data.test is not None
    plain = [pooled_scores(one.cvr, data.test.label, None, 10) for one in fits]
    with (scratch / "table1/results.csv").open() as file:
        tuned = [
            row for row in csv.DictReader(file) if row["seed"] == "0" and row["method"] in methods
        ]
    means = [
        [fmean(float(row[f"test/{key}"]) for row in tuned), fmean(one[key] for one in plain)]
        for key in ("log_loss", "auc")
    ]
    what = "table1 (4,680 trials) against 130 untuned fits"
    rows = [[what, study, 10 * seconds, 10 * seconds / study, *np.ravel(means)]]
    yield ReportTable(
        [
            "work",
            "command, s",
            "plain loop, s",
            "ratio",
            "log loss",
            "its log loss",
            "AUC",
            "its AUC",
        ],
        rows,
        "A whole study on Coat",
        "The plain loop ran seed 0, and its time is multiplied by ten. Scores are those of seed 0.",
    )
