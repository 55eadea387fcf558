"""Fits effects on several axes to counts, for many segments at once.

A cell's count has the mean `expected * exp(sum of its axes' values)`, and the variance
`dispersion * mean + misfit * mean**2`. The values are normal a priori, so each round is a step of
Fisher scoring, and the posterior is Laplace's approximation. Within a round, with `H` the
information, `b` the working score and `K` the prior covariance, everything follows from

    M = (I + H K)^-1 H,    r = (I + H K)^-1 b:

the posterior mean is `K r`, its covariance `K - K M K`, and the evidence for any change to `K` has
a closed form.
"""

from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import accumulate, combinations_with_replacement

import numpy as np

from defcvr.cohorts.clicks import hastened
from defcvr.cohorts.counts import Counts
from defcvr.cohorts.events import Event, EventSearch
from defcvr.cohorts.priors import Effect, Events
from defcvr.data.table import Flags, Floats, Index, sums
from defcvr.system.threads import one_blas_thread

Variances = Mapping[str, float]
"""Of the effects, by name."""
SPEED = "speed"
"""The one axis whose values move conversions between delays, and leave their total alone."""
_FIRST_SEARCH = 2
"""Events are sought once the delay's shape, far off at the start, no longer looks like one."""
_THOROUGH, _BRIEF = (9, 3), (4, 2)
"""The rounds that search, and then those in which the priors stay, so that the values settle."""
_MOST_EVENTS = 6
_CLUMP, _LONE = 4.0, 4
"""An entry's excess counts as 1 standard deviation if it is over 4, and over the fourth largest.
So a lone clump moves no effect, and clumps that recur raise the dispersion."""
_MOST_MISFIT = 0.2**2
"""Beyond this, large cells would weigh as little as small ones, and the totals would not fit."""
_UNEVEN = 0.6
"""By this share of its size, a sale or an outage differs between the cells that it touches."""


class Posterior:
    """The fit. Arrays have the segments first.

    Args:
        trust: For each cell, the share of its evidence that counts.
        start: The `variances` of a similar fit. They are what takes the most rounds to find, so
            the fit is brief unless this is None. Any that it lacks start as usual.

    Attributes:
        values: The posterior mean of all axes' values, end to end.
        dispersion, misfit: Of the counts without their lone clumps.
        lack_of_fit: From 0, if chance explains the misfit, to 1, if it is clearly past its limit.
        clumps: For each cell, the conversions in them.
        total_dispersion: With the clumps, but for the largest.
        events: In the order in which they were found.
    """

    def __init__(
        self,
        counts: Counts,
        effects: Sequence[Effect],
        kinds: Sequence[Events],
        trust: Floats | float = 1.0,
        start: Variances | None = None,
    ) -> None:
        self.counts, self.effects, self.kinds = counts, effects, kinds
        sizes = {effect.axis: len(effect.kernel) for effect in effects}
        *starts, self.size = accumulate(sizes.values(), initial=0)
        self.axes = {a: slice(at, at + n) for (a, n), at in zip(sizes.items(), starts, strict=True)}
        self.values = np.zeros((len(counts.observed), self.size))
        self.variances = {e.name: e.least**2 + e.usual**2 for e in effects}
        if start:
            self.variances |= {
                e.name: max(start[e.name], e.least**2)
                for e in effects
                if e.usual and e.name in start
            }
        self.dispersion, self.misfit, self.lack_of_fit = 1.0, 0.0, 0.0
        self.events: list[Event] = []
        self._score = np.zeros_like(self.values)
        self._search = EventSearch(kinds, self.axes)
        self._seen = np.flatnonzero(counts.seen)
        with one_blas_thread():
            trust = (np.ones(len(counts.seen)) * trust)[counts.seen]
            self._fit(trust, *_THOROUGH if start is None else _BRIEF)

    def log_factor(self, values: Floats, cells: Index | slice = slice(None)) -> Floats:
        """Of the cells' means over `expected`, for values `(..., segments, size)`."""
        return sum(self._term(axis, values, cells) for axis in self.axes)  # type: ignore[return-value]

    def mean(self, values: Floats) -> Floats:
        return self.counts.expected * np.exp(self.log_factor(values))

    def _term(self, axis: str, values: Floats, cells: Index | slice) -> Floats:
        value = values[..., self.axes[axis].start + self.counts.index[axis][cells]]
        if axis != SPEED:
            return value
        # The log of the cell's share when `hastened` by the value, over its share before.
        return value - sum(np.log1p(np.expm1(value) * u[:, cells]) for u in self.counts.quantiles)

    def part(self, *names: str) -> Floats:
        """What the named effects and kinds of event contribute to `values`."""
        total = np.zeros_like(self.values)
        for effect in self.effects:
            if effect.name in names:
                axis = self.axes[effect.axis]
                total[:, axis] += self.variances[effect.name] * self._score[:, axis] @ effect.kernel
        return total + sum(self.amounts(event, *names) for event in self.events)

    def chance(self, name: str) -> Floats:
        """For each value, the chances that events of this kind touch it, added up."""
        total = np.zeros_like(self.values)
        for event in self.events:
            chance = event.chance * self.is_kind(event, name)
            total += np.einsum("gsv,gv->gs", event.columns > 0, chance)
        return total

    def is_kind(self, event: Event, *names: str) -> Flags:
        return np.array([kind.name in names for kind in self.kinds])[event.kind]

    def amounts(self, event: Event, *names: str) -> Floats:
        """What an event's versions of the named kinds contribute to `values`."""
        scores = (self._score[:, None] @ event.columns)[:, 0] * self.is_kind(event, *names)
        return (event.columns @ scores[..., None])[..., 0]

    def errors(self, count: int, random: np.random.Generator) -> Floats:
        """Draws `(count, segments, size)` of the true values less their posterior mean."""
        covariance = self._prior - self._prior @ self._information @ self._prior
        spreads, vectors = np.linalg.eigh(covariance)
        root = vectors * np.sqrt(np.maximum(spreads, 0))[:, None]
        noise = root @ random.standard_normal((*self.values.shape, count))
        return noise.transpose(2, 0, 1)

    def linear_error(self, errors: Floats, cells: Index) -> Floats:
        """What these `errors` add to the cells' `log_factor`, to the first order."""
        place, slope = self._design(cells)
        return sum(errors[..., place[axis]] * slope[axis] for axis in place)  # type: ignore[return-value]

    def _design(self, cells: Index) -> tuple[dict[str, Index], dict[str, Floats | float]]:
        """For each axis, the value that each cell takes, and the slope of `log_factor` in it."""
        place = {axis: at.start + self.counts.index[axis][cells] for axis, at in self.axes.items()}
        slope: dict[str, Floats | float] = dict.fromkeys(place, 1.0)
        speed = self.values[:, place[SPEED]]
        slope[SPEED] = 1 - hastened(self.counts.quantiles[..., cells], speed).sum(0)
        return place, slope

    def _fit(self, trust: Floats, searches: int, settling: int) -> None:
        counts, seen, fitted = self.counts, self._seen, 0.0
        searching = range(_FIRST_SEARCH, _FIRST_SEARCH + searches)
        uneven = np.zeros_like(counts.expected)
        for number in range(searching.stop + settling):
            mean = self.mean(self.values)
            # The first rounds have no events yet, and would take a sale for clumps.
            # Nor may a clump hide behind a rise on the click clock that it caused itself.
            rise = np.maximum(self._term("click", self.part("burst", "step"), slice(None)), 0)
            usual = mean * np.exp(-rise) * (2 if number < searching.start + 2 else 1)
            capped = self._without_clumps(usual, self.misfit + uneven)
            observed, mean, uneven = (x[:, seen] for x in (counts.by_cell(capped), mean, uneven))
            if number:
                self._estimate_noise(observed, mean, uneven, fitted)
            weight = trust * mean / (self.dispersion + (self.misfit + uneven) * mean)
            fitted = self._step(weight, observed / mean - 1, number in searching)
            uneven = (_UNEVEN * self._term("calendar", self.part("shock"), slice(None))) ** 2
            if number < searching[-1]:
                self._estimate_variances()
        self.clumps = counts.by_cell(counts.count - capped)
        clumps = np.sort(counts.count - capped)[:-1]
        self.total_dispersion = self.dispersion + float(clumps @ clumps / capped.sum())

    def _without_clumps(self, mean: Floats, misfit: Floats) -> Floats:
        """The counts of the entries that have conversions."""
        counts = self.counts
        own, misfit = mean.ravel()[counts.place] * counts.share, misfit.ravel()[counts.place]
        spread = np.sqrt((own + self.dispersion) * (self.dispersion + own * misfit))
        excess = np.append((counts.count - own) / spread, np.zeros(_LONE))
        usual = max(np.partition(excess, -_LONE)[-_LONE], _CLUMP)
        return np.where(excess[:-_LONE] > usual, own + spread, counts.count)

    def _estimate_noise(self, count: Floats, mean: Floats, uneven: Floats, fitted: float) -> None:
        """Regresses the squared residuals on the mean and its square, past `fitted` parameters."""
        cells = np.minimum(mean, 1).sum()
        excess = (count - mean) ** 2 * cells / max(cells - fitted, cells / 2) - mean
        variance = mean * (self.dispersion + (self.misfit + uneven) * mean)
        weight = 1 / np.sqrt(variance * (variance + self.dispersion**2))
        linear, square, target = ((weight * part).ravel() for part in (mean, mean**2, excess))
        slopes = np.linalg.lstsq(np.column_stack([linear, square]), target)[0]
        misfit = slopes[1] if slopes[0] > 0 else square @ target / (square @ square + 1e-300)
        self.misfit = float(np.clip(misfit, 0, _MOST_MISFIT))
        standard_error = np.sqrt(2 / (square @ square + 1e-300))
        self.lack_of_fit = float(np.clip((misfit - standard_error) / _MOST_MISFIT, 0, 1))
        self.dispersion = 1 + max(linear @ (target - self.misfit * square) / (linear @ linear), 0)

    def _step(self, weight: Floats, residual: Floats, search: bool) -> float:
        """One step of Fisher scoring. Returns the effective number of parameters."""
        information, gradient = self._derivatives(weight, residual)
        prior, system = np.zeros((self.size, self.size)), np.empty_like(information)
        for effect in self.effects:
            axis = self.axes[effect.axis]
            prior[axis, axis] += self.variances[effect.name] * effect.kernel
        for axis in self.axes.values():
            system[..., axis] = information[..., axis] @ prior[axis, axis]
        system += np.eye(self.size)
        working = gradient[..., None] + information @ self.values[..., None]
        solved = np.linalg.solve(system, np.concatenate([information, working], 2))
        self._information, self._score = solved[..., :-1], solved[..., -1]
        if search:
            self._find_events()
        else:
            for event in self.events:
                self._add(event)
        self._prior = prior
        if self.events:
            root = np.concatenate([event.columns for event in self.events], 2)
            self._prior = root @ root.transpose(0, 2, 1) + prior
        change = (self._prior @ self._score[..., None])[..., 0] - self.values
        # Far from the optimum, a full step on a logarithm overshoots.
        self.values += change / np.maximum(np.abs(change).max(1, keepdims=True) / 1.5, 1)
        return float((self._prior * self._information).sum())

    @cached_property
    def _tallies(self) -> dict[tuple[str, str], Index]:
        """For two axes, where each seen cell of each segment adds to their block of `H`."""
        widths = {axis: at.stop - at.start for axis, at in self.axes.items()}
        index = {axis: self.counts.index[axis][self._seen] for axis in self.axes}
        segment = np.arange(len(self.values))[:, None]
        return {
            (a, b): ((segment * widths[a] + index[a]) * widths[b] + index[b]).ravel()
            for a, b in combinations_with_replacement(self.axes, 2)
        }

    def _derivatives(self, weight: Floats, residual: Floats) -> tuple[Floats, Floats]:
        slope, gradient = self._design(self._seen)[1], np.zeros_like(self.values)
        information = np.empty((*gradient.shape, self.size))
        sloped = {axis: weight * slope[axis] if axis == SPEED else weight for axis in self.axes}
        for (first, second), index in self._tallies.items():
            block = information[:, self.axes[first], self.axes[second]]

            def total(terms: Floats, index: Index = index, block: Floats = block) -> Floats:
                return sums(index, terms.ravel(), block.size).reshape(block.shape)

            block[:] = total(sloped[first] * slope[second] if second == SPEED else sloped[first])
            if first == second:
                gradient[:, self.axes[first]] = total(sloped[first] * residual).diagonal(0, 1, 2)
            else:
                information[:, self.axes[second], self.axes[first]] = block.transpose(0, 2, 1)
        return information, gradient

    def _estimate_variances(self) -> None:
        for effect in self.effects:
            if effect.usual:
                axis, now = self.axes[effect.axis], self.variances[effect.name]
                found = effect.variance(now, self._information[:, axis, axis], self._score[:, axis])
                # Effects that could explain the same thing would else all rise and fall together.
                self.variances[effect.name] = ((found**0.5 * 2 + now**0.5) / 3) ** 2

    def _find_events(self) -> None:
        """Adds the likeliest event, then the next given that one, until none is likely."""
        searching, self.events = np.arange(len(self.values)), []
        while len(searching) and len(self.events) < _MOST_EVENTS:
            self.events.append(self._search.likeliest(self._information, self._score, searching))
            self._add(self.events[-1])
            searching = np.flatnonzero(self.events[-1].chance.sum(1) > 0.5)

    def _add(self, event: Event) -> None:
        """Woodbury's identity, for the event's covariance."""
        for at in np.flatnonzero(event.variance.any(1)):
            root = event.columns[at]
            moved = self._information[at] @ root
            gain = moved @ np.linalg.inv(np.eye(root.shape[1]) + root.T @ moved)
            self._information[at] -= gain @ moved.T
            self._score[at] -= gain @ (self._score[at] @ root)
