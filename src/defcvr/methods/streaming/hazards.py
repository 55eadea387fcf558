"""Our own online method: each click's exact likelihood, a term at a time.

Its constants were chosen on the pre-training periods of five real logs, on a sixth log of repeat
purchases, and on a drifting synthetic one.
"""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from defcvr.config.settings import Positive
from defcvr.data.logs.timeline import Timeline
from defcvr.data.table import Flags, Index
from defcvr.data.times import DAY, Micros
from defcvr.methods.streaming.base import Columns, Entries, Schedule, StreamMethod
from defcvr.stacking import Linear, Setup
from defcvr.stacking.kalman import KalmanAdam

_SHARES = np.array([1, 2, 4, 6, 9, 12, 15, 18, 21, 24, 27, 30]) / 32
"""Of the conversions, by the end of each interval but the last. Half as many scored worse."""
_FEW_VALUES, _FEW_VALUES_PENALTY = 100, 3.0
"""Fields of few values get a tighter prior than ids, whose effects held better on later clicks."""
_LEAST_SHARE = 1e-3
"""No interval's conversions are taken to be rarer, though pre-training may have seen none."""
_DAILY_DRIFT = 0.008
"""Of an effect, in logits. From 0.001 to 0.02, the best differed by log, and this was near all."""
_LEVEL_DRIFT = 2.0
"""How many times faster the intercept drifts. At 4 and above, it followed the real logs' bursts."""
_ADAM_SHARE = 0.25
"""Of the drift, the learning rate of embeddings and layers. For daily steps, that is the usual."""
_MOST_PACE = 4.0
"""Beyond this, all of a click's conversions would fall into the first interval or the last."""
_NOTHING, _TINY = 1e4, 1e-9
"""A value of `R` at which nothing has arrived at any pace, and the least chance of a term."""


class HazardTerms(StreamMethod):
    """A click enters at the end of each interval of the delay that it began without a conversion.

    With `F_k` the share of its conversions that come by the end of interval `k`, it converts in
    that interval with the chance `p (F_k - F_(k-1)) / (1 - p F_(k-1))`. These terms multiply to
    the click's exact likelihood. Each is right on its own, so no row is counted twice, and a
    change in the volume of clicks is not taken for one in their rate.

    `F_k = exp(-R_k exp(pace))` is learned alongside, where the pace has an effect for each value.
    It is 1 at the end of the window. All effects are learned by `KalmanAdam`, and `lr` is the
    standard deviation of their drift in a step.

    Args:
        pace_precision: Of the normal prior on the effects on the pace, and on `log(R_(k-1) - R_k)`.
    """

    needs_biases = True
    rises: Tensor
    nothing: Tensor

    def __init__(self, stack: Setup, schedule: Schedule, *, pace_precision: Positive = 10) -> None:
        super().__init__(stack, schedule)
        self.ages, self.pace_precision = self._ages(), pace_precision
        shares = np.maximum(self.arrived(self.ages + schedule.tick), _LEAST_SHARE)
        rises = np.maximum(np.diff(np.log(np.append(shares[:-1], 1))), _LEAST_SHARE)
        # R is `nothing + rises @ exp(stretch)`, whose row 0 is for the moment of the click.
        later = np.triu(np.ones((len(shares) + 1, len(rises))), -1) * rises
        self.register_buffer("rises", torch.tensor(later, dtype=torch.float32), persistent=False)
        self.register_buffer("nothing", _NOTHING * torch.eye(len(later), 1), persistent=False)
        self.stretch, self.pace = stack.parameter(len(rises)), Linear(stack)
        for parameter in (self.stretch, self.pace.effects.weight):
            stack.decays[parameter] = torch.full(
                (len(stack.trials),), pace_precision / schedule.rows
            )
        if (linear := self.backbone.linear) is not None:
            stack.decays[linear.effects.weight] = (
                stack.per_trial("weight_decay") * self._penalties()
            )

    def _penalties(self) -> Tensor:
        """For each code, as a multiple of the weight decay."""
        few = torch.tensor(self.schedule.sizes) <= _FEW_VALUES
        by_field = torch.where(few, _FEW_VALUES_PENALTY, 1.0)
        return by_field.repeat_interleave(torch.tensor(self.stack.encoder.sizes))[:, None]

    def _ages(self) -> Micros:
        """The last delay in each interval. One far shorter than a step brings nothing sooner."""
        schedule, tick = self.schedule, self.schedule.tick
        ticks = np.maximum(self.stack.curve.quantile(_SHARES) * DAY, schedule.step / 4) / tick
        ages = (np.ceil(ticks - 1e-3).astype(np.int64).clip(min=1) - 1) * tick
        return np.unique(np.append(ages[ages < schedule.wait], schedule.wait))

    @classmethod
    def usual_lr(cls, offline: float, schedule: Schedule) -> float:
        return _DAILY_DRIFT * (schedule.step / DAY) ** 0.5

    def entering(self, log: Timeline, begin: int, end: int) -> Entries:
        parts = [log.reaching(age, begin, end) for age in self.ages.tolist()]
        clicks = np.concatenate(parts)
        interval = np.repeat(np.arange(len(parts)), [len(part) for part in parts])
        own = self.ages.searchsorted(log.delay[clicks])
        clicks, interval, own = (each[own >= interval] for each in (clicks, interval, own))
        return _terms(clicks, interval, interval + 1, own == interval)

    def history(self, log: Timeline) -> Entries:
        """All the intervals that a click has ended, as one term. The stream brings the others."""
        clicks = np.arange(log.before(self.schedule.start - int(self.ages[0])))
        ended = self.ages.searchsorted(self.schedule.start - log.time[clicks])
        own = self.ages.searchsorted(log.delay[clicks]) + 1
        return _terms(clicks, np.zeros_like(own), np.minimum(own, ended), own <= ended)

    def loss(self, batch: Columns) -> Tensor:
        """After `since` intervals without a conversion: none in `until`, or one in the last."""
        codes, until = batch["codes"], batch["until"]
        remaining = torch.addmm(self.nothing, self.rises, self.stretch.exp()).neg()
        ends = torch.cat([batch["since"], until - 1, until])[:, 0]
        pace = self.pace(codes).clamp(-_MOST_PACE, _MOST_PACE).exp()
        arrived = (remaining.index_select(0, ends).view(3, *pace.shape) * pace).exp()
        before, last_begun, last_ended = (arrived * self.backbone(codes).sigmoid()).unbind()
        chance = torch.where(batch["positive"], last_begun, 1) - last_ended
        return (1 - before).clamp(min=_TINY).log() - chance.abs().clamp(min=_TINY).log()

    def history_loss(self, batch: Columns) -> Tensor:
        return self.loss(batch)

    def configure_optimizers(self) -> KalmanAdam:
        stack, drift = self.stack, self.stack.per_trial("lr")
        optimiser = self.adam(_ADAM_SHARE * drift, self.schedule.usual_batch, KalmanAdam)
        precision = (stack.per_trial("weight_decay") * self.schedule.rows).clamp(min=1)
        if (linear := self.backbone.linear) is not None:
            optimiser.filter(linear.intercept, precision, _LEVEL_DRIFT * drift)
            optimiser.filter(linear.effects.weight, precision * self._penalties(), drift)
        for parameter in (self.stretch, *self.pace.parameters()):
            optimiser.filter(parameter, torch.full_like(drift, self.pace_precision), drift)
        return optimiser

    def on_pretrained(self, optimiser: Optimizer, history: Iterable[Columns]) -> None:
        """Tells the filter how well each effect is known by now."""
        assert isinstance(optimiser, KalmanAdam)
        for batch in history:
            self.training_step(batch).backward()
            optimiser.observe(move=False)
            self.zero_grad()

    def on_step_start(self, optimiser: Optimizer) -> None:
        assert isinstance(optimiser, KalmanAdam)
        optimiser.drift()


def _terms(clicks: Index, since: Index, until: Index, positive: Flags) -> Entries:
    return Entries(clicks, {"since": since, "until": until, "positive": positive})
