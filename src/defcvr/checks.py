"""The known-truth check: whether a method finds the true CVR of simulated data."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from defcvr.config import presets
from defcvr.config.settings import Count, Share, checked
from defcvr.data.dataset import Source
from defcvr.data.ratings import Injection, SyntheticSource
from defcvr.errors import DefcvrError
from defcvr.experiments.evaluation import fit_one
from defcvr.reports.tables import Estimate


@dataclass(frozen=True)
class Verdict:
    """How a method's test predictions compare with the true CVR.

    Attributes:
        ratios: The mean prediction over the mean true CVR, for each seed.
        rmse: The root mean squared error of single predictions. A method can get the mean right
            and each row wrong.
    """

    method: str
    ratios: tuple[float, ...]
    rmse: float
    tolerance: float

    @property
    def ratio(self) -> float:
        return fmean(self.ratios)

    @property
    def unbiased(self) -> bool:
        return abs(self.ratio - 1) <= self.tolerance

    def __str__(self) -> str:
        error = f" ± {Estimate.mean_of(self.ratios).error:.3f}" if len(self.ratios) > 1 else ""
        verdict = "unbiased to within" if self.unbiased else "biased by more than"
        return (
            f"{self.method} is {verdict} {100 * self.tolerance:g}%: it predicts "
            f"{self.ratio:.3f}{error} times the true mean CVR, with an RMSE of {self.rmse:.3f}."
        )


def simulation(*, delay: bool = True, selection: bool = True) -> SyntheticSource:
    """Ratings on which sampling error is about 1%, and each bias that is asked for is strong.

    Exponential delays hide 40% of the positives. Selection makes a positive 4.5 times as likely
    to be observed as a negative.
    """
    return SyntheticSource(
        users=4000,
        items=200,
        rows=150_000,
        test_items=50,
        validation_share=0.5,
        feature_selection=0.0,
        outcome_selection=1.5 * selection,
        delay=Injection(mislabel_ratio=0.4) if delay else Injection(distribution="none"),
    )


def known_truth(
    method: str,
    source: Source | None = None,
    *,
    overrides: Mapping[str, Any] | None = None,
    config_dir: str | Path | None = None,
    seeds: Count = 5,
    tolerance: Share = 0.03,
) -> Verdict:
    """Trains a preset on simulated data, and compares its predictions with the true CVR.

    Args:
        source: A `SyntheticSource` or a `SyntheticLogSource`; by default `simulation()`.
        overrides: Settings as on the command line, such as `{"backbone": "fm", "lr": 0.03}`.
        config_dir: The folder of your own presets and classes.
    """
    checked(known_truth, {"seeds": seeds, "tolerance": tolerance}, "")
    source = source or simulation()
    folders = [presets.importable(config_dir)] if config_dir else []
    opened, scores = source.open(), []
    for seed in range(seeds):
        config = presets.compose(method, {**(overrides or {}), "seed": seed}, folders, source)
        data = opened.load(seed)
        if data.test is None or data.test.true_cvr is None:
            raise DefcvrError(
                f"dataset={source.name} has no test rows whose true CVR is known. Give a "
                "SyntheticSource or a SyntheticLogSource."
            )
        scores.append(fit_one(source, config, opened).record.metrics)
    ratios = tuple(one["test/true_ratio"] for one in scores)
    return Verdict(method, ratios, fmean(one["test/true_rmse"] for one in scores), tolerance)
