"""The conversions that clicks already made will still bring, as joint draws."""

from collections.abc import Iterable, Iterator

import numpy as np

from defcvr.cohorts.clicks import Clicks, still_converts
from defcvr.cohorts.model import CohortModel
from defcvr.data.table import Floats, Index, sums

COVERAGE = 0.9
TAILS = (1 - COVERAGE) / 2, (1 + COVERAGE) / 2
DRAWS = 1000
_GROUPS_AT_ONCE = 1000
_NOTHING = 1e-300
"""Stands in for a sum of 0 in divisions."""


class Pending:
    """Each open click's chance of converting still, and how far sums of those may be off.

    A draw of a group's sum takes one draw of the common fit, one of a field's segments, and then
    chance, as overdispersed as the log's own counts are.

    Args:
        clicks: All those younger than the window, under the row model that `model` was given.
        field: The field whose segments' doubts count; by default the one that changed most clearly.

    Attributes:
        clicks: As given, with the rates and the speeds of their segments' fits.
        arrived: For each, the share of its conversions that is due by now.
        rate: For each, its chance of converting at all, had nothing been seen of it.
        chance: For each, that of converting still; 0 if it has converted.
    """

    def __init__(self, model: CohortModel, clicks: Clicks, field: int | None = None) -> None:
        common, random = model.common, np.random.default_rng(0)
        for at, fit in model.segments.items():
            clicks = clicks.adjusted(*fit.adjustments(clicks.codes[:, at], clicks.elapsed))
        self._weight, self._dispersion = clicks.weight, common.posterior.total_dispersion
        cohort = common.triangle.row_of(clicks.elapsed) - 1
        self._cell = age = common.bins.of(cohort)
        factor, draws = common.to_come(DRAWS, random, model.whole.past_error())
        self._factors = draws[:, None, : age.max(initial=0) + 1]

        arrived = common.triangle.clicks.arrived(clicks.elapsed, clicks.speed)
        self.clicks, self.arrived, self.rate = clicks, arrived, clicks.rate * factor[age]
        chance = still_converts(clicks.rate, arrived) * factor[age] * ~clicks.converted
        # A row model has seen which clicks converted, and so rates the open ones too low.
        due = clicks.due @ ((1 - arrived) * factor[age])
        self.chance = np.minimum(chance * due / max(float(clicks.weight @ chance), 1e-300), 1)

        self._own = np.zeros(len(age))
        field = next(iter(model.segments), None) if field is None else field
        if field is not None and len(age):
            fit, value = model.segments[field], clicks.codes[:, field]
            doubts = fit.doubts(DRAWS, random)[
                ..., fit.bins.of(common.bins.starts[: age.max() + 1])
            ]
            segment = np.minimum(fit.segment_of(value), doubts.shape[1] - 1)
            self._factors, self._cell = self._factors * doubts, segment * doubts.shape[2] + age
            known = model.clicks
            seen = sums(known.codes[:, field], known.weight * known.chance, value.max() + 1)
            self._own = fit.own_variance(seen)[value] * (segment == len(fit.values))
        self._factors = np.ascontiguousarray(self._factors.reshape(DRAWS, -1).T)

    def draws(self, group: Index, groups: int, apart: bool = False) -> Iterator[Floats]:
        """The groups' conversions to come, as `(some groups, DRAWS)` in the groups' order.

        Args:
            apart: Whether the groups are the values of the field, so that a value too small for a
                segment gets a doubt of its own.
        """
        random, due = np.random.default_rng(1), self._weight * self.chance
        total, square, own = (sums(group, due * x, groups) for x in (1, self.chance, self._own))
        total = np.maximum(total, _NOTHING)
        # A sum of unequal chances varies about as much as this many equal ones.
        trials = np.ceil(total / np.clip(square / total, 1e-6, 1))
        noise = (self._dispersion - 1) / np.maximum(total, 1e-3)
        if apart:
            noise += own / total
        from scipy import sparse  # The API imports this module, also where only a model is served.

        mass = sparse.csr_array((due, (group, self._cell)), (groups, len(self._factors)))
        for start in range(0, groups, _GROUPS_AT_ONCE):
            draws = np.zeros((min(_GROUPS_AT_ONCE, groups - start), DRAWS))
            # Most groups of a long log have no open click, and nothing to draw.
            rows = start + np.flatnonzero(total[start : start + len(draws)] > _NOTHING)
            shape = 1 / np.maximum(noise[rows, None], 1e-9)
            means = mass[rows] @ self._factors * random.gamma(shape, 1 / shape, (len(rows), DRAWS))
            draws[rows - start] = binomial(random, trials[rows, None], means)
            yield draws

    def intervals(
        self, group: Index, groups: int, drawn: "CountBounds | None" = None
    ) -> tuple[Floats, Floats]:
        """The lower and upper bounds `(2, groups)` of each group's sum, and those `(2,)` of all.

        Args:
            drawn: Of all the `draws`, if the caller has made them.
        """
        both = (drawn or CountBounds(self.draws(group, groups))).found()
        by_group = (sums(group, self._weight * x, groups) for x in (self.chance, self.chance > 0))
        mean, most = (np.append(each, each.sum()) for each in by_group)
        both = np.stack([np.clip(both[0], 0, mean), np.clip(both[1], mean, most)])
        return both[:, :-1], both[:, -1]


class CountBounds:
    """Gathers the `count_bounds` of groups' draws, which are too many to keep."""

    def __init__(self, parts: Iterable[Floats] = ()) -> None:
        self._bounds: list[Floats] = []
        self._total = np.zeros(DRAWS)
        for draws in parts:
            self.add(draws)

    def add(self, draws: Floats) -> None:
        self._bounds.append(count_bounds(draws))
        self._total += draws.sum(0)

    def found(self) -> Floats:
        """`(2, groups + 1)`: of each group, and last of their sum."""
        return np.column_stack([*self._bounds, count_bounds(self._total)])


def count_bounds(draws: Floats) -> Floats:
    """The lower and the upper bound `(2, ...)` of whole counts `(..., DRAWS)`."""
    # Spread over a unit, whole counts give intervals that hold no more often than they say.
    jitter = np.random.default_rng(2).uniform(-0.5, 0.5, DRAWS)
    lower, upper = tails(draws + jitter)
    return np.stack([np.ceil(lower), np.floor(upper)])


def tails(draws: Floats) -> Floats:
    """The quantiles `(2, ...)` at `TAILS`. To sort first is several times faster than to select."""
    return np.quantile(np.sort(draws), TAILS, -1, overwrite_input=True)


def binomial(random: np.random.Generator, trials: Floats, mean: Floats) -> Floats:
    """With more trials where the mean would not fit in them."""
    trials = np.maximum(trials, np.ceil(mean)).clip(1, 1e15)
    return random.binomial(trials.astype(np.int64), np.minimum(mean / trials, 1)).astype(float)
