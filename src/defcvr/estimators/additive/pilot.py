"""The pilot: an additive fit that finds how much to trust each field.

Each code's effect is taken as normal around a smooth function of the code (of its frequency for
text, of its rank for numbers), with a variance for each field. Backfitting alternates Newton
steps on the effects with maximum marginal likelihood for those priors (empirical Bayes). In a log,
the rows of one value and day count as a clump.
"""

from copy import copy
from functools import cached_property
from typing import Self

import numpy as np

from defcvr.data.encoder import Encoder
from defcvr.data.table import Floats
from defcvr.estimators.additive.backfitting import Backfit
from defcvr.estimators.additive.clumps import Cells, click_days
from defcvr.estimators.additive.effects import Effects, coarse_first, field_effects
from defcvr.estimators.additive.embeddings import find_embeddings
from defcvr.estimators.additive.pairs import find_pairs
from defcvr.estimators.additive.prior import Prior
from defcvr.estimators.additive.refining import refine
from defcvr.estimators.likelihood import Rows
from defcvr.serving.factors import Factors
from defcvr.serving.members import Additive

_MOST_ROWS, _MOST_CODES = 1_000_000, 40_000_000
"""A larger sample hardly changes the priors. The second limits the memory of a wide table."""
_SWEEPS, _FURTHER_SWEEPS = 6, 3
"""From nothing, and from a fit that is close. They need only settle the priors: `mode` goes on."""
_INTERACTING_FIELDS = 20
"""Only the strongest fields are tried together, as that work grows with their square."""
_RANKING_ROWS = 10_000
"""Enough to tell which those are."""


class Pilot:
    """The fit to some rows, or to a sample of them. Each `with_` method gives a new one.

    In a log, effects do not follow a value's frequency. Buyers come back, so the frequency is
    partly an outcome, and a new customer would be rated like one who never bought.

    Args:
        start: A fit of the same fields to go on from.

    Attributes:
        rows: Those that it was fitted to, which are one in `stride` of those given.
    """

    def __init__(
        self, rows: Rows, encoder: Encoder, is_log: bool, start: "Pilot | None" = None
    ) -> None:
        given = len(rows.table)
        most = min(_MOST_ROWS, _MOST_CODES // max(len(encoder.fields), 1))
        self.rows = rows = rows.take(rows.table.sample(most)) if given > most else rows
        self.encoder, self.stride = encoder, given / len(rows.table)
        self._days = click_days(rows.table) if is_log else None
        self._fields = field_effects(rows.table, encoder, self._days)
        self._pairs: dict[tuple[int, int], Effects] = {}
        self.embeddings: Factors | None = None
        self._fit = Backfit(rows.likelihood.derivatives, rows.likelihood.base_logit(), rows.offset)
        if start:
            self._fit.sparsity = start._fit.sparsity
            self._fit.sums += start._fit.intercept - self._fit.intercept
            self._fit.intercept = start._fit.intercept
            for term, earlier in zip(self._fields, start._fields, strict=True):
                self._fit.sums += term.start_from(earlier)
        self._fit.fit(coarse_first(self._fields), _FURTHER_SWEEPS if start else _SWEEPS)

    def with_pairs(self) -> Self:
        """With the pairs of fields whose combinations explain what the fields alone do not."""
        pilot = self._copy()
        fields = {at: self._fields[at] for at in self._strongest}
        relevance = dict(enumerate(self._relevance))
        pilot._pairs = find_pairs(pilot._fit, fields, relevance, self._days, self.clump_shares)
        if not pilot._pairs:
            return self
        pilot._fit.sweep(pilot._terms, _FURTHER_SWEEPS - 1)
        return pilot

    def with_embeddings(self) -> Self:
        """With the interactions of low rank, if there are any. The pairs keep what those leave."""
        pilot = self._copy()
        for pair in pilot._pairs.values():
            pilot._fit.sums -= pair.clear()
        codes = {at: self._fields[at].codes() for at in self._strongest}
        found = find_embeddings(pilot._fit, codes, self.encoder.sizes, self.clump_shares)
        if found is None:
            return self
        pilot.embeddings = found
        pilot._fit.sweep(pilot._terms, _FURTHER_SWEEPS)
        return pilot

    def with_weights(self, factor: Floats) -> Self:
        """With each of its own `rows` weighing so many times as much."""
        pilot, rows = self._copy(), self.rows
        pilot.rows = Rows(rows.table, rows.arrived, rows.weight * factor)
        pilot._fit.derivatives_at = pilot.rows.likelihood.derivatives
        pilot._fit.sweep(pilot._terms, _FURTHER_SWEEPS - 1)
        return pilot

    def mode(self, rows: Rows) -> Additive:
        """The posterior mode under the priors found, for the `rows` that it was given."""
        pilot = self._copy()
        information = pilot._fit.derivatives()[1] * self.stride
        for term in pilot._terms:
            term.fix_prior(information)
        if self.stride == 1:
            pilot._fit.sweep(pilot._terms, _FURTHER_SWEEPS)
        else:
            start = self.estimate
            terms = dict(zip(start.tables, pilot._by_table, strict=True))
            pilot._fit.intercept += refine(terms, rows, start, self.embeddings)
        return pilot.estimate

    def _copy(self) -> Self:
        pilot = copy(self)
        pilot._fields = [*map(copy, self._fields)]
        pilot._pairs = {pair: copy(term) for pair, term in self._pairs.items()}
        pilot._fit = copy(self._fit)
        pilot._fit.sums = self._fit.sums.copy()
        return pilot

    @property
    def _terms(self) -> list[Effects]:
        return [*coarse_first(self._fields), *self._pairs.values()]

    @property
    def _by_table(self) -> list[Effects]:
        """The terms in the order of the `estimate`'s tables."""
        return [*self._fields, *self._pairs.values()]

    @property
    def _relevance(self) -> list[float]:
        return [max(term.relevance, self._fit.sparsity.own) for term in self._fields]

    @cached_property
    def _strongest(self) -> list[int]:
        """By a sample of the rows, as a sorted log's first ones may all be of one campaign."""
        rows = self.rows.table.sample(min(len(self.rows.table), _RANKING_ROWS))
        spreads = [term.values.take(term.codes(rows)).std() for term in self._fields]
        return sorted(np.argsort(spreads)[::-1][:_INTERACTING_FIELDS].tolist())

    @property
    def pairs(self) -> tuple[tuple[int, int], ...]:
        return tuple(self._pairs)

    @property
    def estimate(self) -> Additive:
        return self._additive(self._fit.intercept, "values")

    def _additive(self, intercept: float, part: str) -> Additive:
        values = [getattr(term, part) for term in self._by_table]
        return Additive.from_vector(
            intercept, np.concatenate(values), self.encoder.sizes, self.pairs
        )

    def prior(self) -> Prior:
        """For a fit to all the rows that were given."""
        terms, information = self._by_table, self._fit.derivatives()[1] * self.stride
        return Prior(
            self.estimate,
            self._additive(0.0, "centres"),
            [term.spread for term in terms],
            np.concatenate([term.design_effects(information) for term in terms]),
            self._relevance,
            float(self.rows.weight.sum(dtype=float)) * self.stride,
        )

    @cached_property
    def _most_clumped(self) -> int:
        """The field whose clumps cost the most evidence."""
        information = self._fit.derivatives()[1]
        return int(np.argmin([term.cells.held(information).sum() for term in self._fields]))

    @cached_property
    def clump_shares(self) -> Floats:
        """For each of its `rows`, the share that counts of what it tells about interactions.

        The luck of one order can pass for an interaction, as its rows agree in most fields. That
        of one device on one day cannot, as its rows differ in all the others.
        """
        at, cells = self._most_clumped, self._fields[self._most_clumped].cells
        others = [self._fields[other].codes() for other in self._strongest if other != at]
        return cells.row_shares(cells.likeness(others) * self._fit.derivatives()[1])

    @property
    def information(self) -> float:
        """What its rows hold about an interaction."""
        return float(self.clump_shares @ self._fit.derivatives()[1])

    def clump_weights(self, rows: Rows) -> Floats:
        """Weights with the mean 1 for any rows, for a learner that cannot allow for clumps."""
        at, table = self._most_clumped, rows.table
        if not (variance := self._fields[at].cells.variance):
            return np.ones(len(table))
        cells = Cells(table.field(at), self.encoder.sizes[at], click_days(table), variance)
        shares = cells.row_shares(rows.derivatives(table.apply(self.estimate.logit))[1])
        return shares / shares.mean()
