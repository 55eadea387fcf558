"""Distributions of the delay that can take any shape: several peaks, daily or weekly cycles."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, pad

from defcvr.config.settings import Count
from defcvr.data.table import Floats, Table
from defcvr.delays.censored import Censored
from defcvr.stacking import Setup


class _Flexible(Censored):
    def share_arrived(self, table: Table) -> Floats:
        """Without fields, a distribution of any shape is the delay curve."""
        return self.curve.arrived(table.elapsed)


class Piecewise(_Flexible):
    """A hazard that is constant within each bin; the last bin has no end.

    The output multiplies the hazard of all bins alike. The bins are the curve's `hazard_bins`.
    """

    edges: Tensor
    start: Tensor
    learned: Tensor

    def __init__(self, setup: Setup, *, bins: Count, features: bool) -> None:
        super().__init__(setup, 1, features=features)
        edges, hazard, learned = self.curve.hazard_bins(bins)
        buffers = {
            "edges": edges / self.unit,
            "start": np.log(hazard * self.unit)[:, None],
            "learned": learned[:, None],
        }
        for name, values in buffers.items():
            self.register_buffer(name, torch.tensor(values, dtype=torch.float32), persistent=False)
        # A light penalty holds a bin with few conversions near its start.
        self.shift = setup.penalised_by("delay_weight_decay").parameter(len(edges), penalty=0.02)
        self.intercept.requires_grad_(bool(self.learned.all()))

    def log_survival(self, outputs: Tensor, time: Tensor) -> Tensor:
        hazard, place = self.log_baseline().exp(), self._bin(time)
        before = pad((hazard[:-1] * self.edges.diff()[:, None]).cumsum(0), (0, 0, 1, 0))
        within = time - self.edges[place, None]
        cumulative = before.index_select(0, place) + hazard.index_select(0, place) * within
        return -cumulative * outputs.squeeze(1).exp()

    def log_density(self, outputs: Tensor, time: Tensor) -> Tensor:
        log_hazard = self.log_baseline().index_select(0, self._bin(time)) + outputs.squeeze(1)
        return log_hazard + self.log_survival(outputs, time)

    def log_baseline(self) -> Tensor:
        """`(bins, trials)`: the log hazard where the output is 0."""
        return self.start + self.shift * self.learned

    def _bin(self, time: Tensor) -> Tensor:
        return torch.bucketize(time[:, 0], self.edges[1:], right=True)


class NoDeF(_Flexible):
    """A hazard that is a sum of Gaussian kernels, each weighted by the fields (Yoshikawa & Imai).

    The kernels alone would leave some conversions pending forever, so a constant hazard, the last
    output, is added: `sigmoid(logit)` is then the eventual CVR. If no row is mature, that hazard
    could shrink to nothing unseen, so past the last kernel the delay curve's own is added too.
    """

    centres: Tensor

    def __init__(self, setup: Setup, *, kernels: Count, features: bool) -> None:
        super().__init__(setup, kernels + 1, features=features)
        reach = min(self.curve.follow_up, float(self.curve.quantile(0.99))) / self.unit
        self.bandwidth = reach / max(kernels - 1, 1) / 2
        centres = torch.linspace(0, reach, kernels)[:, None]
        self.register_buffer("centres", centres, persistent=False)
        self.intercept.data -= 1
        self.reach, self.tail = reach, 0.0
        if self.curve.follow_up < self.clock.maturity:
            halfway = self.curve.quantile((1 + self.curve.arrived(reach * self.unit)) / 2)
            self.tail = math.log(2) / max(float(halfway) / self.unit - reach, self.bandwidth)

    def log_survival(self, outputs: Tensor, time: Tensor) -> Tensor:
        normal, width = torch.special.ndtr, self.bandwidth
        mass = normal((time[:, None] - self.centres) / width) - normal(-self.centres / width)
        kernels = (outputs[:, :-1].sigmoid() * mass).sum(1) * math.sqrt(2 * math.pi)
        return -kernels - outputs[:, -1].exp() * time - self.tail * (time - self.reach).relu()

    def log_density(self, outputs: Tensor, time: Tensor) -> Tensor:
        # A kernel's height is in units of 1 / bandwidth, so that it can follow a narrow peak.
        distance = ((time[:, None] - self.centres) / self.bandwidth).square() / 2
        log_kernels = (logsigmoid(outputs[:, :-1]) - distance).logsumexp(1)
        log_hazard = torch.logaddexp(log_kernels - math.log(self.bandwidth), outputs[:, -1])
        if self.tail:
            log_hazard = torch.logaddexp(log_hazard, (self.tail * (time > self.reach)).log())
        return log_hazard + self.log_survival(outputs, time)
