"""How much of each learned effect carries over to later clicks.

Rows held out at random share their bursts with the training rows: one user's spree, one week's
promotion. Future rows do not. So the fit is repeated as of an earlier day, each of its terms is
regressed against the clicks that followed, and the final model's terms are scaled by the slopes.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.special import expit

from defcvr.data.dataset import Dataset
from defcvr.data.table import Codes, Floats, Table
from defcvr.data.weights import sampling_noise, worth
from defcvr.delays.deadline import Replay
from defcvr.methods.auto.level import with_mean
from defcvr.methods.auto.pilot import Prior, score_and_information
from defcvr.serving.predictor import Predictor
from defcvr.stacking.batch import as_tensor

_LATER_SHARE, _LEAST_CONVERSIONS, _MOST_ROWS = 0.15, 100, 200_000
_SPREAD, _LEAST_EVIDENCE = 0.2, 3.0
_LARGE = 0.05
_EFFECTS, _FACTORS = "backbone.linear.effects.weight", "backbone.factors.weight"

Name = tuple[str, int | tuple[int, int]]
"""A term: the `own` effects of a field or pair, their `smooth` centres, or the `factors`."""


def replayed(data: Dataset) -> Dataset | None:
    """The log as of an earlier day, with the later clicks to validate on; None if too small."""
    table = data.train
    order = np.argsort(table.elapsed)
    shown = np.cumsum(data.curve.arrived(table.elapsed[order]) * worth(table)[order])
    place = min(np.searchsorted(shown, _LATER_SHARE * shown[-1]), len(table) // 3)
    deadline = float(table.elapsed[order[place]])
    recent = table.elapsed <= deadline + data.clock.resolution / 2
    if min(table.converted[recent].sum(), table.converted[~recent].sum()) < _LEAST_CONVERSIONS:
        return None
    replay = Replay.of(table, data.curve, deadline)
    earlier = replace(
        table,
        converted=table.converted & ~replay.missed,
        delay=np.where(replay.missed, np.float32(np.nan), table.delay),
        elapsed=table.elapsed - np.float32(deadline),
    ).take(np.flatnonzero(replay.kept))
    if earlier.converted.sum() < _LEAST_CONVERSIONS:
        return None
    later = table.take(np.flatnonzero(~replay.kept))
    return replace(data, train=earlier, validation=later, eventual=None)


def shortfall(then: Predictor, now: Predictor, replay: Dataset) -> float:
    """How many times higher a model rates clicks once it has trained on them; at least 1.

    The effects of ids fit their own rows' luck, and the mean of a convex function rises with that
    spread. So a level that is right on the training rows is too low on new ones. `then` has not
    seen the replay's later clicks, and `now` has; the earlier clicks cancel their intercepts.
    """
    earlier, later = (
        table.take(table.sample(min(len(table), _MOST_ROWS)))
        for table in (replay.train, replay.validation)
    )
    # A large new campaign is no sample of the values that will be new next.
    usual = np.ones(len(later), bool)
    for before, after in zip(earlier.codes().T, later.codes().T, strict=True):
        share = np.bincount(after, worth(later)) / worth(later).sum()
        usual &= ((np.bincount(before, minlength=len(share))[: len(share)] > 0) | (share < _LARGE))[
            after
        ]
    if not usual.any():
        return 1.0
    old, new = (
        worth(table) @ now.cvr(table.codes()) / (worth(table) @ then.cvr(table.codes()))
        for table in (earlier, later.take(np.flatnonzero(usual)))
    )
    return max(float(new / old), 1.0)


@dataclass(frozen=True)
class Terms:
    """A model whose logit is an intercept plus terms that can be scaled one by one."""

    model: Predictor
    prior: Prior

    @property
    def names(self) -> list[int | tuple[int, int]]:
        return [*range(len(self.model.encoder.sizes)), *self.prior.pairs]

    def values(self, codes: Codes) -> dict[Name, Floats]:
        linear = self.model.network.backbone.linear
        assert linear is not None
        with torch.no_grad():
            index = (linear.with_pairs(as_tensor(codes)).T + linear.effects.offsets).numpy()
        effects, centres = self.model.weights[_EFFECTS].mean(1)[index], self.prior.centres[index]
        terms: dict[Name, Floats] = {("factors", 0): self.model.logit(codes) - effects.sum(0)}
        for name, effect, centre in zip(self.names, effects, centres, strict=True):
            terms["own", name], terms["smooth", name] = effect - centre, centre
        return terms

    def slopes(self, later: Table, final: Predictor) -> dict[Name, float]:
        """Each term's slope on the later clicks; none unless they clearly differ from 1.

        The `final` model says how much of each click has arrived. One delay curve for all would
        make a field that slows conversions look like one whose effect has faded.
        """
        later = later.take(later.sample(min(len(later), _MOST_ROWS)))
        terms = self.values(later.codes())
        terms = {
            name: values - values.mean() for name, values in terms.items() if values.std() > 0.01
        }
        design = np.column_stack([np.ones(len(later)), *terms.values()])
        weight, offset = worth(later) / sampling_noise(later), later.columns.get("offset", 0.0)
        arrived = np.clip(final.arrived(later.codes(), later.elapsed), 1e-6, 1 - 1e-9)
        start = np.append(
            np.log(weight @ later.converted / (weight @ arrived)), np.ones(len(terms))
        )

        def evidence(spread: float) -> tuple[float, Floats]:
            """Laplace's approximation, if the slopes vary around 1 both together and apart."""
            covariance = np.zeros((len(start), len(start)))
            covariance[0, 0], covariance[1:, 1:] = 100, spread**2 * (1 + np.eye(len(terms)))
            precision, slopes = np.linalg.inv(covariance), start.copy()
            for _ in range(10):  # Fisher scoring.
                cvr = expit(design @ slopes + offset)
                score, curvature = score_and_information(cvr, later.converted, arrived, weight)
                information = (design.T * curvature) @ design + precision
                gradient = design.T @ score - precision @ (slopes - start)
                slopes += np.linalg.solve(information, gradient).clip(-1, 1)
            fit = weight @ np.log(np.where(later.converted, cvr * arrived, 1 - cvr * arrived))
            cost = (slopes - start) @ precision @ (slopes - start)
            return fit - (cost + np.linalg.slogdet(information @ covariance)[1]) / 2, slopes[1:]

        (fading, slopes), (steady, _) = evidence(_SPREAD), evidence(1e-4)
        if not fading > steady + _LEAST_EVIDENCE:
            return {}
        return dict(zip(terms, slopes.clip(0, 1).tolist(), strict=True))

    def scaled(self, slopes: dict[Name, float], table: Table) -> Predictor:
        """The model with its terms scaled, and the same mean prediction on `table` as before."""
        model, linear = self.model, self.model.network.backbone.linear
        assert linear is not None
        own, smooth = (
            np.repeat([slopes.get((kind, name), 1.0) for name in self.names], linear.effects.sizes)
            for kind in ("own", "smooth")
        )
        shift = ((smooth - own) * self.prior.centres)[:, None]
        weights = model.weights | {_EFFECTS: own[:, None] * model.weights[_EFFECTS] + shift}
        if _FACTORS in weights:
            weights[_FACTORS] = weights[_FACTORS] * slopes.get(("factors", 0), 1.0) ** 0.5
        faded = replace(model, weights={k: v.astype(np.float32) for k, v in weights.items()})
        codes = table.codes(table.sample(min(len(table), _MOST_ROWS)))
        return with_mean(faded, codes, model.cvr(codes))
