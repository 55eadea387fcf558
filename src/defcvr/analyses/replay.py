"""Replaying a log: at each cut-off, train on what was known and predict the next clicks."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from defcvr.config.recipe import Config
from defcvr.data.dataset import Dataset, Source
from defcvr.data.logs import ClickLog
from defcvr.data.table import Flags, Floats, Index
from defcvr.data.times import DAY, in_words
from defcvr.errors import DefcvrError, NotApplicableError
from defcvr.experiments.evaluation import fit_one, is_thread_safe
from defcvr.experiments.rolling import Cutoffs, backtest_cutoffs
from defcvr.system.memory import available_memory
from defcvr.system.progress import progress
from defcvr.system.threads import thread_count, thread_pool

_BYTES_PER_WORKER, _BYTES_PER_ROW = 500_000_000, 200
"""The memory to allow for a cut-off: its fits' samples, and its snapshot and codes."""


@dataclass(frozen=True)
class CutoffResult:
    """One cut-off's test rows, and what each method that applies there made of them.

    Attributes:
        time: Of each click, in days whose whole numbers are midnights.
        segment: Each row's position in `segments`.
        refusals: Why the other methods do not apply.
    """

    cutoff: str
    time: Floats
    label: Flags
    weight: Floats
    segment: Index
    segments: list[str]
    cvr: dict[str, Floats] = field(default_factory=dict)
    metrics: dict[str, dict[str, float]] = field(default_factory=dict)
    refusals: dict[str, str] = field(default_factory=dict)


def replay(
    log: ClickLog, configs: Mapping[str, Config], cutoffs: Cutoffs, by: str | None
) -> tuple[list[CutoffResult], list[str]]:
    """The rounds, and sentences on them. A cut-off where the first method fails is left out."""
    days, test_days = backtest_cutoffs(log, cutoffs)
    outcomes = _Replay(log, test_days, configs, by).run(days)
    rounds = [each for each in outcomes if isinstance(each, CutoffResult)]
    skipped = [each for each in outcomes if isinstance(each, str)]
    if not rounds:
        raise DefcvrError(f"No cut-off can be replayed. {skipped[-1]}")
    plan = (
        f"Trained at {', '.join(each.cutoff for each in rounds)}, and tested each time on the "
        f"clicks of the next {in_words(test_days * DAY)}. "
        f"Window: {in_words(log.snapshot.window)}."
    )
    return rounds, [plan, *skipped]


@dataclass(frozen=True)
class _Draws:
    """A `Loader` of one cut-off's data by seed, which all its methods share."""

    by_seed: dict[int, Dataset]

    def load(self, seed: int) -> Dataset:
        return self.by_seed[seed]


class _Replay:
    """Each cut-off is cut from the one reading of the log, and sees nothing of another's fits."""

    def __init__(
        self, log: ClickLog, test_days: float, configs: Mapping[str, Config], by: str | None
    ) -> None:
        self._log, self._test_days, self._configs, self._by = log, test_days, configs, by
        self._span, self._cutting, self._stopped = log.span(), threading.Lock(), False

    def run(self, days: Sequence[float]) -> list[CutoffResult | str]:
        """For each day its result, or why it has none. They run side by side if their fits can."""
        with progress("Backtest", len(days) * len(self._configs)) as self._advance:
            if not all(map(is_thread_safe, self._configs.values())):
                return [*map(self._outcome, days)]
            each = _BYTES_PER_WORKER + _BYTES_PER_ROW * len(self._log.events)
            workers = min(thread_count(), len(days), available_memory() // each)
            with thread_pool(max(workers, 1)) as pool:
                try:  # The latest takes longest, so it starts first.
                    return [*pool.map(self._outcome, days[::-1])][::-1]
                finally:
                    self._stopped = True  # After an error or Ctrl-C, no further fit starts.

    def _outcome(self, day: float) -> CutoffResult | str:
        try:
            with self._cutting:  # The log and its engine serve one thread at a time.
                log = self._log.at(day, self._test_days)
                result, draws = self._test_rows(log, self._span.label(day)), self._draws(log)
            self._fit(log.source, draws, result)
        except NotApplicableError as refusal:
            return f"Left out the cut-off {self._span.label(day)}: {refusal}"
        return result

    def _test_rows(self, log: ClickLog, cutoff: str) -> CutoffResult:
        snapshot = log.snapshot
        if not len(snapshot.test):
            raise NotApplicableError("No click with a final label follows it.")
        if not snapshot.converted.any():
            raise NotApplicableError("No conversion was seen before it.")
        groups = log.groups(self._by)
        weight = snapshot.column(log.events.roles.weight, snapshot.test)
        weight = np.ones(len(snapshot.test)) if weight is None else weight.astype(np.float64)
        time, label = snapshot.click_times(snapshot.test) / DAY, snapshot.labels(snapshot.test)
        return CutoffResult(cutoff, time, label, weight, groups.test.copy(), groups.labels)

    def _draws(self, log: ClickLog) -> _Draws:
        """Without the orders: a backtest scores no values, so none are fitted."""
        seeds = {config.get("seed", 0) for config in self._configs.values()}
        return _Draws({seed: replace(log.load(seed), orders=None) for seed in seeds})

    def _fit(self, source: Source, draws: _Draws, result: CutoffResult) -> None:
        """The baselines are the first method under its own preset, and may keep its choices."""
        choices: dict[str, Any] = {}
        for name, config in self._configs.items():
            if self._stopped:
                return
            try:
                preset = config["choices"]["method"]
                scored = fit_one(source, config, draws, choices.get(preset))
                choices.setdefault(preset, scored.fit.choices)
                assert scored.cvr is not None
                result.cvr[name], result.metrics[name] = scored.cvr, scored.record.metrics
            except NotApplicableError as refusal:
                if not result.cvr:
                    raise
                result.refusals[name] = str(refusal)
            self._advance()
