"""The cohort model: a common fit, and one for each field whose values have changes of their own."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from defcvr.cohorts.bins import Bins
from defcvr.cohorts.clicks import Clicks, log_odds
from defcvr.cohorts.common import CommonFit
from defcvr.cohorts.counts import Triangle
from defcvr.cohorts.inference import Variances
from defcvr.cohorts.level import Level, Track, cautious_shift, logit_shift
from defcvr.cohorts.replay import RECENT
from defcvr.cohorts.segments import Screening, SegmentFit
from defcvr.cohorts.volume import VolumeFit
from defcvr.data.table import Floats, Table, slices

_MOST_FIELDS = 2
"""A third field mostly repeats what two have shown, and on real logs added only noise."""
_FACTORS = np.geomspace(0.003, 1000, 1000)
"""Offsets are interpolated between those of these factors on the rate."""
_LEAST_EVIDENCE = 2.0
"""The log Bayes factor that earns a lone field a fit. Among `n` fields it takes `log n` more."""


class CohortModel:
    """Fits how a log moves apart from its row model.

    Args:
        fields: The columns of the codes that may show changes of their own.
        always: One of those that is fitted whether it shows any or not.
        speeds: Whether a field is also fitted for speeds that the row model has wrong.
        nominal: Whether the clicks only stand in for unknown ones, so that a rate is a volume.
        start: The `variances` of a model of the same log. The fits that it has go on from there.
        rough: Whether all fits are brief, even without a start.

    Attributes:
        whole: The common fit before any field's.
        common: Fitted last, so that one large segment's change is not taken for everyone's.
        segments: The fit of each field that has one, the clearest change first.
    """

    def __init__(
        self,
        clicks: Clicks,
        fields: Sequence[int] = (),
        always: int | None = None,
        speeds: bool = True,
        nominal: bool = False,
        start: Mapping[int | None, Variances] | None = None,
        rough: bool = False,
    ) -> None:
        self.clicks, self.nominal, self._start, self._rough = clicks, nominal, start or {}, rough
        self._fit = VolumeFit if nominal else CommonFit
        self.whole = self.common = self._fit(Triangle(clicks), self._start_of(None))
        self.segments: dict[int, SegmentFit] = {}
        least, waiting = _LEAST_EVIDENCE + math.log(max(len(fields), 1)), list(fields)
        while waiting and len(self.segments) < _MOST_FIELDS:
            screening = Screening(self.common)
            evidence = {at: screening.evidence(clicks.codes[:, at]) for at in waiting}
            changed = {at for at in waiting if evidence[at].steps > least}
            misjudged = {at for at in waiting if speeds and evidence[at].speeds > least}
            waiting = sorted(changed | misjudged, key=waiting.index)
            if waiting:
                # A change in the rate matters more than a speed that was a little off.
                best = max(waiting, key=lambda at: (at in changed, max(evidence[at])))
                waiting.remove(best)
                self._fit_field(best, modelled=True, apart=best in changed)
        if always is not None and always not in self.segments:
            steps = Screening(self.common).evidence(clicks.codes[:, always]).steps
            self._fit_field(always, modelled=always in fields, apart=steps > _LEAST_EVIDENCE)

    def _fit_field(self, at: int, modelled: bool, apart: bool) -> None:
        clicks = self.common.triangle.clicks
        fit = self.segments[at] = SegmentFit(
            self.common, clicks.codes[:, at], modelled, apart, self._start_of(at)
        )
        clicks = clicks.adjusted(*fit.adjustments(clicks.codes[:, at], clicks.elapsed))
        self.common = self._fit(Triangle(clicks), self.common.posterior.variances)

    def _start_of(self, field: int | None) -> Variances | None:
        return self._start.get(field, {} if self._rough else None)

    @property
    def variances(self) -> dict[int | None, Variances]:
        """Of each field's fit, and under None of the whole."""
        own: dict[int | None, Variances] = {None: self.whole.posterior.variances}
        return own | {field: fit.posterior.variances for field, fit in self.segments.items()}

    def offsets(self, table: Table) -> Floats:
        """For a row model to train with, so that it takes no movement in time for an effect."""
        common, clicks, so_far = self.common, self.clicks, self.common.so_far()
        so_far /= np.average(so_far[common.bins.of(common.triangle.row - 1)], weights=clicks.due)
        shifts = cautious_shift(_FACTORS, clicks.rate, clicks.weight)
        values = {at: table.field(at) for at in self.segments}
        offsets = np.empty(len(table), np.float32)
        for part in slices(len(table)):
            elapsed = table.elapsed[part]
            factor = so_far[common.bins.of(common.triangle.row_of(elapsed) - 1)]
            for at, fit in self.segments.items():
                factor *= fit.movement(values[at][part], elapsed)
            offsets[part] = np.interp(factor, _FACTORS, shifts)
        return offsets

    def level(self, scale: float = 1.0) -> Level:
        """What makes the row model's rates those of the lasting level, times `scale`."""
        elapsed = self.clicks.elapsed
        recent = np.flatnonzero(elapsed <= max(np.quantile(elapsed, 0.05), elapsed.min() + RECENT))
        codes = self.clicks.codes[recent]
        rate, weight = self.clicks.rate[recent], self.clicks.weight[recent]
        whole, tracks, apart = self.whole, [], np.ones((len(recent), 2))
        for at, fit in self.segments.items():
            level = fit.level()
            apart *= level[fit.segment_of(codes[:, at]), :2]
            level[:, 0] = whole.hedged(level[:, 0], 1.0)
            # The values without a segment of their own move together, like new ones.
            rest = level[-1] if len(level) > len(fit.values) else np.ones(level.shape[1])
            shared = cautious_shift(rest, rate, weight)
            members = (self.clicks.codes[:, at] == value for value in fit.values)
            own = [
                cautious_shift(factor, self.clicks.rate[rows], self.clicks.weight[rows]) - shared
                for factor, rows in zip(level, members, strict=False)
            ]
            ages = self._ages(fit.bins)
            tracks += [Track.of(ages, shared), Track.of(ages, own, at, fit.values)]
        # Whether a change lasts is judged on what all the fits together do to the recent clicks.
        ahead, now = self.common.level[:2] * np.average(apart, 0, weight * rate)
        lasting = whole.hedged(np.array(whole.lasting(now, ahead)), whole.plain)
        due = scale * lasting * (weight @ rate)
        shifted = 1 / (1 + np.exp(-log_odds(rate) - Level(tuple(tracks)).shift(codes)))
        shifts = logit_shift(self.common.level * scale, rate, weight)
        shifts[0] = logit_shift(due / (weight @ shifted), shifted, weight)
        return Level((Track.of(self._ages(self.common.bins), shifts), *tracks))

    def _ages(self, bins: Bins) -> Floats:
        return self.common.triangle.days_ago(np.maximum(bins.middles, 0))
