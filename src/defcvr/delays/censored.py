"""The likelihood of what was observed, for any distribution of the delay (Chapelle 2014)."""

import math
from abc import ABC, abstractmethod

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import softplus

from defcvr.data.table import Floats, Table
from defcvr.delays.base import Delay
from defcvr.stacking import Batch, Linear, Setup

_TINY = torch.finfo(torch.float32).tiny
_COARSE = 1e-3
"""Below this share of the median delay, a tick is too short to subtract survivals across."""


def log_complement(log_share: Tensor) -> Tensor:
    """`log(1 - exp(log_share))`. Only a share that has rounded to 1 meets the bound."""
    return torch.log(-torch.expm1(log_share.clamp(max=-(_TINY**0.5))))


def censored_loss(logit: Tensor, log_evidence: Tensor, converted: Tensor) -> Tensor:
    """`-log(p E)` where converted, else `-log(1 - p + p E)`, for `E = exp(log_evidence)`."""
    late = logit + log_evidence
    return softplus(logit) - torch.where(converted, late, softplus(late))


def shown_loss(logit: Tensor, arrived: Tensor, converted: Tensor) -> Tensor:
    """The log loss of the label as observed, whose chance is `p * arrived`."""
    evidence = torch.where(converted, arrived.clamp(min=1e-9), 1 - arrived)
    return censored_loss(logit, evidence.log(), converted)


def _condensed(times: Floats, groups: int = 256) -> Floats:
    """The mean and the size of each run of the sorted times."""
    starts = np.unique(np.arange(groups) * len(times) // groups)[: len(times)]
    count = np.diff(starts, append=len(times))
    return np.stack([np.add.reduceat(np.sort(times), starts, dtype=np.float64) / count, count])


class Censored(Delay, ABC):
    """A converted row has likelihood `p f(delay)`; any other, `1 - p + p S(elapsed)`.

    A subclass gives `log f` and `log S`. This class cuts the distribution off at the window and
    allows for delays that are recorded only to the day. Times reach the subclass in units of the
    median delay, so that parameters near 0 are a fair start whatever the log's pace.

    Args:
        outputs: How many parameters the distribution has. Each is linear in the fields.
        features: Whether they depend on the fields at all.
    """

    def __init__(self, setup: Setup, outputs: int = 1, *, features: bool = True) -> None:
        super().__init__(setup)
        setup = setup.penalised_by("delay_weight_decay")
        self.unit = float(self.curve.quantile(0.5))
        self.head = Linear(setup, outputs) if features else None
        self.intercept = self.head.intercept if self.head else setup.parameter(outputs, penalty=0)

    @abstractmethod
    def log_survival(self, outputs: Tensor, time: Tensor) -> Tensor:
        """`log P(delay > time)`, from `(rows, outputs, trials)` and positive times `(rows, 1)`."""

    @abstractmethod
    def log_density(self, outputs: Tensor, time: Tensor) -> Tensor:
        """The log density at `time`, with the shapes of `log_survival`."""

    def outputs(self, codes: Tensor) -> Tensor:
        return self.head(codes) if self.head else self.intercept[None]

    def loss(self, logit: Tensor, batch: Batch) -> Tensor:
        outputs = self.outputs(batch.codes)
        evidence = self._log_evidence(outputs, batch.converted, batch.delay, batch.elapsed)
        return censored_loss(logit, evidence, batch.converted)

    def arrived(self, codes: Tensor, elapsed: Tensor) -> Tensor:
        return self._arrived(self.outputs(codes), elapsed)

    def share_arrived(self, table: Table) -> Floats:
        """From this family's own fit, so that what it misjudges cancels out of the propensities."""
        seen = table.converted
        parts = [_condensed(times) for times in (table.delay[seen], table.elapsed[~seen])]
        time, count = torch.tensor(np.concatenate(parts, 1), dtype=torch.float32)[..., None]
        converted = (torch.arange(len(time)) < parts[0].shape[1])[:, None]
        outputs = self.intercept.detach()[None, :, :1].clone().requires_grad_()
        logit = torch.tensor(seen.mean(), dtype=torch.float32).logit(1e-3).requires_grad_()
        optimiser = torch.optim.LBFGS([outputs, logit], max_iter=30, line_search_fn="strong_wolfe")

        def objective() -> Tensor:
            optimiser.zero_grad()
            evidence = self._log_evidence(outputs, converted, time, time)[:, :1]
            loss = (censored_loss(logit, evidence, converted) * count).sum() / len(table)
            loss.backward(inputs=[outputs, logit])
            return loss

        optimiser.step(objective)
        with torch.no_grad():
            share = self._arrived(outputs, torch.tensor(table.elapsed)[:, None])[:, 0]
        return share.double().numpy() if share.isfinite().all() else super().share_arrived(table)

    def _arrived(self, outputs: Tensor, elapsed: Tensor) -> Tensor:
        waiting = torch.zeros_like(elapsed, dtype=torch.bool)
        log_pending = self._log_evidence(outputs, waiting, elapsed, elapsed)
        return torch.where(elapsed > 0, -torch.expm1(log_pending), 0.0)

    def _log_evidence(
        self, outputs: Tensor, converted: Tensor, delay: Tensor, elapsed: Tensor
    ) -> Tensor:
        """Given a conversion within the window: the log chance of the delay, or of none yet."""
        clock, unit = self.clock, self.unit
        tick = clock.resolution / unit
        time = torch.where(converted, delay, elapsed) / unit
        # A settled row's value is replaced below. Its time only has to keep the gradient finite.
        settled = None
        if torch.compiler.is_compiling() or elapsed.max() >= clock.maturity:  # ONNX cannot branch.
            settled = ~converted & (elapsed >= clock.maturity)
            time = time.masked_fill(settled, 0)
        started = time > 0
        log_survival = self.log_survival(outputs, time + ~started)
        if tick > _COARSE:
            log_survival = log_survival * started
            log_after = self.log_survival(outputs, time + tick)
            log_seen = log_survival + log_complement(log_after - log_survival)
        else:
            middle = (time + tick / 2).clamp(min=1e-6)
            log_seen = self.log_density(outputs, middle) - math.log(unit)
        if math.isinf(clock.maturity):
            evidence = torch.where(converted, log_seen, log_survival)
        else:
            log_beyond = self.log_survival(outputs, torch.full_like(time, clock.maturity / unit))
            log_pending = log_survival + log_complement(log_beyond - log_survival)
            evidence = torch.where(converted, log_seen, log_pending) - log_complement(log_beyond)
        return evidence if settled is None else evidence.masked_fill(settled, -math.inf)
