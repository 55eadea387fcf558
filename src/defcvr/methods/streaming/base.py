"""The contract of a streaming method: which rows enter when, and what each costs."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, TypeVar

import numpy as np
import torch
from pytorch_lightning import LightningModule
from torch import Tensor
from torch.optim import Optimizer

from defcvr.backbones import Backbone
from defcvr.data.logs.timeline import Timeline
from defcvr.data.table import Floats, Index
from defcvr.data.times import DAY, Micros
from defcvr.delays import cross_entropy
from defcvr.delays.censored import shown_loss
from defcvr.errors import NotApplicableError
from defcvr.serving.heads import LinkedHeads, linked_logit
from defcvr.serving.members import Member
from defcvr.serving.networks import BackboneNetwork, state_of
from defcvr.stacking import Setup, StackedAdam

Adam = TypeVar("Adam", bound=StackedAdam)
Columns = Mapping[str, Tensor]
"""A batch: `codes` of the shape `(rows, fields)`; `weight` and the entries' own as `(rows, 1)`."""


@dataclass(frozen=True)
class Schedule:
    """What pre-training fixes for the life of a stream. Times are as in a `Timeline`.

    Attributes:
        start: Where pre-training ends and the first step begins.
        wait: The longest delay that counts: the window, and any lag of the reports.
        rows, mean_weight: Of the pre-training clicks.
        sizes: Of the fields, at the start.
        max_values: The most values that a field grows to.
        batch_size: The most rows in a batch.
        usual_batch: The clicks of a usual step, up to that.
    """

    start: int
    step: int
    tick: int
    wait: int
    rows: int
    mean_weight: float
    sizes: Sequence[int]
    max_values: int
    batch_size: int
    usual_batch: float


@dataclass(frozen=True)
class Entries:
    """Rows to learn from: their clicks' places in the timeline, and further values for each."""

    clicks: Index
    columns: dict[str, np.ndarray]

    @classmethod
    def joined(cls, *parts: "Entries") -> "Entries":
        columns = {n: np.concatenate([p.columns[n] for p in parts]) for n in parts[0].columns}
        return cls(np.concatenate([part.clicks for part in parts]), columns)


class StreamMethod(LightningModule, ABC):
    """Learns a stack of trials online. A subclass takes its own settings by keyword.

    A batch's loss is a sum, so that a quiet step does not weigh as much as a busy one.

    Attributes:
        link: How the `heads` give the rate, as in `linked_logit`; None for the backbone's sigmoid.
        needs_biases: Whether a plain module is given a bias for each code.
        is_causal: False if it learns labels before they are known.
    """

    link: ClassVar[str | None] = None
    needs_biases: ClassVar[bool] = False
    is_causal: ClassVar[bool] = True

    def __init__(self, stack: Setup, schedule: Schedule) -> None:
        super().__init__()
        self.stack, self.schedule = stack, schedule
        self.backbone = self.new_head()
        if type(self.backbone).pretrain is not Backbone.pretrain:
            raise NotApplicableError(
                "This backbone freezes what it learns before training, so it cannot follow a "
                "stream's new values. Use another, such as backbone=fm."
            )

    def new_head(self) -> Backbone:
        return self.stack.backbone.build(Backbone, self.stack)

    @property
    def heads(self) -> list[Backbone]:
        """Those that are served, and learn from the stream. Any others stay as pre-trained."""
        return [self.backbone]

    @classmethod
    def usual_lr(cls, offline: float, schedule: Schedule) -> float:
        """Adam's rate never falls here, so it is far below the one that a fit starts at."""
        return max(offline / 20, 0.001)

    # The stream

    @abstractmethod
    def entering(self, log: Timeline, begin: int, end: int) -> Entries:
        """The rows of a step. They may tell nothing that happens from `end` on."""

    def loss(self, batch: Columns) -> Tensor:
        """`(rows, trials)`. Without a correction, the cross-entropy of the column `positive`."""
        return cross_entropy(self.backbone(batch["codes"]), batch["positive"])

    def training_step(self, batch: Columns, batch_idx: int = 0) -> Tensor:
        return (self.loss(batch) * batch["weight"]).sum()

    def on_step_start(self, optimiser: Optimizer) -> None:
        """Is called before a step's rows enter, even if there are none."""

    def configure_optimizers(self) -> StackedAdam:
        return self.adam(self.stack.per_trial("lr"), self.schedule.usual_batch, StackedAdam)

    def adam(self, lr: Tensor, rows: float, kind: type[Adam]) -> Adam:
        """With weight decays for a loss that sums over so many rows."""
        own, stock = (
            {parameter: decay * rows for parameter, decay in decays.items()}
            for decays in (self.stack.decays, self.stack.stock_decays)
        )
        optimiser = kind(own, lr)
        if stock:
            optimiser.add_parameters(stock, lr[0])
        return optimiser

    # Pre-training

    def arrived(self, elapsed: Micros | int) -> Floats:
        """The share of the conversions whose delay is below `elapsed`, in pre-training."""
        return self.stack.curve.arrived(elapsed / DAY).astype(np.float32)

    def history(self, log: Timeline) -> Entries:
        """The clicks before the start, as they were known then."""
        clicks = np.arange(log.before(self.schedule.start))
        elapsed = self.schedule.start - log.time[clicks]
        converted = log.delay[clicks] < elapsed
        return Entries(clicks, {"positive": converted, "arrived": self.arrived(elapsed)})

    def history_loss(self, batch: Columns) -> Tensor:
        """The log loss of the label as known, whose chance is `p F(elapsed)`."""
        return shown_loss(self.backbone(batch["codes"]), batch["arrived"], batch["positive"])

    def start_at(self, rate: float) -> None:
        self.backbone.start_at(rate)

    def on_pretrained(self, optimiser: Optimizer, history: Iterable[Columns]) -> None:
        """Is given the stream's new optimiser, and one more pass over the history if it wants."""

    # Serving

    @torch.no_grad()
    def logits(self, codes: Tensor) -> Floats:
        """`(rows, trials)`."""
        logits = [head(codes).numpy() for head in self.heads]
        return linked_logit(self.link, logits) if self.link else logits[0]

    def member(self) -> Member:
        """A copy of what a stack of one trial serves."""
        stack = self.stack
        networks = tuple(
            BackboneNetwork(
                stack.encoder,
                stack.curve,
                stack.backbone,
                {name: each.detach().numpy().copy() for name, each in state_of(head).items()},
                seed=stack.trials[0].seed,
            )
            for head in self.heads
        )
        return LinkedHeads(self.link, networks) if self.link else networks[0]
