"""What a conversion is worth, and how much of that is paid back.

    E[value | x, delay, period] = exp(sum of the fields' effects) * growth(delay) * price(period)

It is fitted by the gamma quasi-likelihood, which gets means right whatever the values'
distribution, with each effect shrunk by its evidence. A refund is a second conversion: it has a
chance that depends on `x`, and a delay of its own, counted from the order.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import expit

from defcvr.data.curve import DelayCurve, estimate_curve
from defcvr.data.dataset import Orders
from defcvr.data.encoder import FIRST, Cycle, Encoder, Numeric
from defcvr.data.pipeline.encoding import quantile_edges
from defcvr.data.table import Codes, Floats, Index
from defcvr.data.weights import worth
from defcvr.estimators.additive.backfitting import Backfit
from defcvr.estimators.additive.clumps import Cells, click_days
from defcvr.estimators.additive.effects import Effects, Sparsity
from defcvr.estimators.likelihood import Likelihood
from defcvr.serving.members import Additive

_MOST_ORDERS = 200_000
"""A sample of this size fixes a mean value to within a percent."""
_SWEEPS = 8
_DELAY_BINS, _PERIODS = 8, 12
_TAIL = 0.999
"""Beyond this quantile, an order's ratio to its mean raises all means alike, and not its own."""
_PEERS, _SLIP = 3, 5
"""A ratio over 5 times the third largest is rather a slip than the tail, and counts as that."""
_USUAL_REFUNDS = 20
"""Until there are this many refunds, large orders are taken to come back as often as others."""


def without_slips(ratio: Floats) -> Floats:
    """Ratios of values to their means, with a limit that one mistyped order cannot pass."""
    peers = np.sort(ratio[ratio > 0])[-_PEERS:]
    return np.minimum(ratio, _SLIP * peers[0])


@dataclass(frozen=True)
class Refunds:
    """The chance and the delay of a refund.

    Attributes:
        shares: What the refunds seen paid back, each as a share of its order.
        loss: The share of the value that is lost for each unit of chance. It is below 1 if
            refunds are partial, and above if large orders come back more often.
    """

    logit: Additive
    curve: DelayCurve
    shares: Floats
    loss: float

    def chance(self, codes: Codes) -> Floats:
        return expit(self.logit.logit(codes))


@dataclass(frozen=True)
class ValueModel:
    """The fit to a log's orders.

    Attributes:
        orders: With the expected value in place of each that the log lacks.
        size: The log of a conversion's mean value at today's prices, before `growth`.
        delays: The bins of delays that each have a factor in `growth`.
        price: For each order, the level of its period's values over today's.
        levels: The factor of each segment, if `fit` was given any.
        level: That of each order.
        refunds: None if none has been seen.
    """

    encoder: Encoder
    orders: Orders
    size: Additive
    delays: Numeric
    growth: Floats
    price: Floats
    levels: Floats | None = None
    level: Floats | float = 1.0
    refunds: Refunds | None = None

    @classmethod
    def fit(
        cls, orders: Orders, encoder: Encoder, window: float, segments: Cells | None = None
    ) -> "ValueModel":
        """Today's prices are those of the latest half `window`, or the latest tenth of orders.

        Args:
            segments: Of the orders, where the features do not tell them. A dear and slow one
                would else pass for a value that grows with the delay, in all of them.
        """
        table, rows = orders.table, _sample(~np.isnan(orders.value))
        delays = Numeric("delay", quantile_edges(table.delay[rows], _DELAY_BINS, None))
        periods = Numeric("age", quantile_edges(np.floor(orders.age[rows] / 7), _PERIODS, None))
        late, period = delays.encode(table.delay), periods.encode(np.floor(orders.age / 7))
        timing = [
            Effects(Cells(codes[rows], field.size), "rank")
            for codes, field in ((late, delays), (period, periods))
        ]
        own = [Effects(Cells(segments.index[rows], segments.size))] if segments else []
        size = _log_mean(orders, encoder, rows, orders.value, [*own, *timing])
        growth, price = np.exp(timing[0].values), np.exp(timing[1].values)[period]
        today = price[orders.age <= max(window / 2, float(np.quantile(orders.age, 0.1)))].mean()
        size = replace(size, intercept=size.intercept + float(np.log(today)))
        model = cls(encoder, orders, size, delays, growth, price / today)
        if segments:
            levels = np.exp(own[0].values)
            model = replace(model, levels=levels, level=levels[segments.index])
        value = np.where(np.isnan(orders.value), model.fitted(), orders.value)
        refund = np.where(np.isnan(orders.refund), value, orders.refund)
        orders = replace(orders, value=value, refund=refund)
        return replace(model, orders=orders, refunds=_refunds(orders, encoder))

    def fitted(self) -> Floats:
        """The mean value of each of the orders, before refunds."""
        table = self.orders.table
        size = np.exp(table.apply(self.size.logit)) * self.level
        return size * self.growth_at(table.delay) * self.price

    def growth_at(self, delay: Floats) -> Floats:
        return self.growth[FIRST + np.searchsorted(self.delays.edges, delay, side="right")]

    def mean_growth(
        self, arrived: Callable[[Floats], Floats], start: Floats, stop: Floats
    ) -> Floats:
        """Of each row's conversion, given a delay from `start` to `stop`.

        Args:
            arrived: From a time for each row to the share of its conversions due by then.
        """
        first = before = arrived(start)
        # Where nothing is due, the growth is that at the start.
        total = 1e-12 * self.growth_at(start)
        for edge, growth in zip((*self.delays.edges, np.inf), self.growth[FIRST:], strict=True):
            after = arrived(np.clip(edge, start, stop))
            total, before = total + growth * (after - before), after
        return total / (before - first + 1e-12)

    def lost(self, codes: Codes) -> Floats:
        """The share of an order's value that is refunded, on average."""
        if self.refunds is None:
            return np.zeros(len(codes))
        return np.minimum(self.refunds.loss * self.refunds.chance(codes), 0.99)

    def net(self, curve: DelayCurve) -> Additive:
        """The log of a new conversion's mean value, net of refunds, whatever its delay.

        Young clicks have shown only their early orders, so each order is scaled by the mean
        growth of all delays over that of the delays which its click could show.
        """
        table = self.orders.table
        start, end = np.zeros(len(table)), np.full(len(table), curve.times[-1])
        final, shown = (
            self.mean_growth(curve.arrived, start, stop) for stop in (end, table.elapsed)
        )
        value = self.orders.value / self.price * final / shown * (1 - table.apply(self.lost))
        return _log_mean(self.orders, self.encoder, _sample(value >= 0), value)


def _sample(chosen: np.ndarray) -> Index:
    rows = np.flatnonzero(chosen)
    return rows[:: len(rows) // _MOST_ORDERS + 1]


def _effects(orders: Orders, encoder: Encoder, rows: Index) -> dict[int, Effects]:
    """For each column but the cycles. Coarse ones go first, to take what they share with others."""
    table = orders.table.take(rows)
    codes, days = table.wide_codes(), click_days(table)
    return {
        at: Effects(
            Cells(codes[:, at], field.size, days), "rank" if isinstance(field, Numeric) else None
        )
        for at, field in sorted(enumerate(encoder.columns), key=lambda each: each[1].size)
        if not isinstance(field, Cycle)
    }


def _additive(intercept: float, effects: dict[int, Effects]) -> Additive:
    return Additive(float(intercept), {(at,): effects[at].values for at in sorted(effects)})


def _log_mean(
    orders: Orders, encoder: Encoder, rows: Index, value: Floats, further: Sequence[Effects] = ()
) -> Additive:
    """Fits these rows' values. The `further` terms are fitted in place, and not returned."""
    effects, weight, value = _effects(orders, encoder, rows), worth(orders.table)[rows], value[rows]
    terms, sparsity, shift = [*effects.values(), *further], Sparsity(), np.zeros(len(rows))
    rank = max(min(int(_TAIL * len(rows)), len(rows) - _PEERS), len(rows) // 2)
    for _ in range(_SWEEPS):
        for term in terms:
            ratio = value * np.exp(-shift)
            ratio = np.minimum(ratio, np.partition(ratio, rank)[rank] or np.inf)
            residual = ratio / np.average(ratio, weights=weight) - 1
            # Orders of one fixed price have no noise, and must not make the information infinite.
            information = weight / max(float(weight @ residual**2) / len(rows), 1e-4)
            level, change = term.update(information * residual, information, sparsity)
            shift += change - level
        sparsity = Sparsity.of(terms)
    # The means are scaled to add up to the values, tail and all.
    mean = np.exp(shift)
    return _additive(
        np.log(np.average(without_slips(value / mean), weights=weight * mean)), effects
    )


def _refunds(orders: Orders, encoder: Encoder) -> Refunds | None:
    refunded, weight = ~np.isnan(orders.refund_delay), worth(orders.table)
    if orders.refund_clock is None or not (orders.refund * weight).any():
        return None
    curve = estimate_curve(orders.refund_delay, orders.age, orders.refund_clock, weight)
    arrived, rows = curve.arrived(orders.age), _sample(weight > 0)
    effects = _effects(orders, encoder, rows)
    likelihood = Likelihood(refunded[rows], arrived[rows], weight[rows])
    fitted = Backfit(likelihood.derivatives, likelihood.base_logit(), np.zeros(len(rows)))
    fitted.fit([*effects.values()], _SWEEPS)
    logit = _additive(fitted.intercept, effects)

    due = weight * expit(orders.table.apply(logit.logit)) * arrived
    value, paid = without_slips(orders.value), orders.refund[refunded]
    shares = paid / np.maximum(orders.value[refunded], 1e-9 + paid / _SLIP)
    usual = _USUAL_REFUNDS * np.average(value, weights=weight)
    lost = (weight * value)[refunded] @ shares + usual * shares.mean()
    return Refunds(logit, curve, shares, float(lost / (due @ value + usual)))
