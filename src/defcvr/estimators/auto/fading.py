"""How much of each learned effect carries over to later clicks.

Rows held out at random share their bursts with the training rows: one user's spree, one week's
promotion. Future rows do not. So the fit is repeated as of an earlier day, each of its terms is
regressed against the clicks that followed, and the final model's terms are scaled by the slopes.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import expit

from defcvr.data.dataset import Dataset
from defcvr.data.table import Codes, Floats, Table
from defcvr.data.weights import sampling_noise, worth
from defcvr.estimators.additive.backfitting import Prior, score_and_information
from defcvr.estimators.auto.level import with_mean
from defcvr.serving.members import Additive, Fields
from defcvr.serving.predictor import Predictor

_MOST_ROWS = 200_000
_SPREAD = 0.2
"""The prior standard deviation of a slope around 1, if effects do fade."""
_LEAST_EVIDENCE = 3.0
"""The log Bayes factor, 20 to 1, that it takes to believe in fading."""
_LARGE = 0.05
"""The share of the later clicks from which a new value counts as a launch."""

Name = tuple[str, Fields]
"""A term: the `own` effects of a field or pair, their `smooth` centres, or the `factors`."""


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
        known = np.bincount(before, minlength=len(share))[: len(share)] > 0
        usual &= (known | (share < _LARGE))[after]
    if not usual.any():
        return 1.0
    old, new = (
        worth(table) @ now.cvr(table.wide_codes()) / (worth(table) @ then.cvr(table.wide_codes()))
        for table in (earlier, later.take(np.flatnonzero(usual)))
    )
    return max(float(new / old), 1.0)


@dataclass(frozen=True)
class Terms:
    """A model whose first member is additive, as terms that can be scaled one by one."""

    model: Predictor
    prior: Prior

    @property
    def _additive(self) -> Additive:
        first = self.model.members[0]
        assert isinstance(first, Additive)
        return first

    def values(self, codes: Codes) -> dict[Name, Floats]:
        terms: dict[Name, Floats] = {}
        terms["factors", ()] = self.model.logit(codes) - self._additive.logit(codes)
        for fields in self._additive.tables:
            centre = self.prior.centres.effect(fields, codes)
            terms["own", fields] = self._additive.effect(fields, codes) - centre
            terms["smooth", fields] = centre
        return terms

    def slopes(self, later: Table, final: Predictor) -> dict[Name, float]:
        """Each term's slope on the later clicks; none unless they clearly differ from 1.

        The `final` model says how much of each click has arrived. One delay curve for all would
        make a field that slows conversions look like one whose effect has faded.
        """
        later = later.take(later.sample(min(len(later), _MOST_ROWS)))
        terms = self.values(later.wide_codes())
        terms = {
            name: values - values.mean() for name, values in terms.items() if values.std() > 0.01
        }
        design = np.column_stack([np.ones(len(later)), *terms.values()])
        weight, offset = worth(later) / sampling_noise(later), later.columns.get("offset", 0.0)
        arrived = np.clip(final.arrived(later.wide_codes(), later.elapsed), 1e-6, 1 - 1e-9)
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
        tables = {}
        for fields, effects in self._additive.tables.items():
            centres = self.prior.centres.tables[fields]
            own, smooth = (slopes.get((kind, fields), 1.0) for kind in ("own", "smooth"))
            tables[fields] = own * (effects - centres) + smooth * centres
        factors = (each.scaled(slopes.get(("factors", ()), 1.0)) for each in self.model.members[1:])
        faded = replace(self.model, members=(Additive(self._additive.intercept, tables), *factors))
        codes = table.wide_codes(table.sample(min(len(table), _MOST_ROWS)))
        return with_mean(faded, codes, self.model.cvr(codes))
