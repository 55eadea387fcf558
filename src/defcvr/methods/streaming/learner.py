"""A streaming method with its optimiser: pre-training, the steps, and the state between them.

It calls the module's own hooks and starts no Trainer, whose overhead would be most of a small step.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count, islice

import numpy as np
import torch

from defcvr.backbones import Backbone, as_backbone
from defcvr.config.spec import ComponentSpec
from defcvr.config.trainer import usual_batch_size
from defcvr.config.trial import Trial
from defcvr.data.curve import DelayCurve
from defcvr.data.encoder import Encoder
from defcvr.data.logs.timeline import Timeline
from defcvr.data.table import Codes, Floats, Index
from defcvr.methods.streaming.base import Columns, Entries, Schedule, StreamMethod
from defcvr.methods.streaming.growth import dump_state, load_state
from defcvr.serving.members import Arrays
from defcvr.stacking import Embedding, Setup, StackedAdam, rows_at_once, seeded
from defcvr.stacking.batch import as_tensor

_LEAST_UPDATES = 150
"""In pre-training. Five epochs of a small log have 30, which leave its effects far too small."""
_EPOCHS = 5
"""The published protocol's."""
_LEAST_BATCHES = 32
"""In the last pass, so that the squares of their gradients measure the information steadily."""
_SHRINKING = 4
"""The default prior's precision over an offline fit's, since effects must hold on later clicks."""
_STACK_BYTES = 1.5e9
"""As in an offline fit."""


@dataclass(frozen=True)
class Blueprint:
    """All that it takes to build a streaming method, apart from its trials and vocabularies."""

    method: ComponentSpec
    backbone: ComponentSpec
    schedule: Schedule
    curve: DelayCurve

    @property
    def kind(self) -> type[StreamMethod]:
        return self.method.resolve(StreamMethod)

    @property
    def _backbone(self) -> ComponentSpec:
        return as_backbone(self.backbone, self.kind.needs_biases)

    def offline(self, trial: Trial, encoder: Encoder) -> Trial:
        """With the defaults of an offline fit, and with its learning rate."""
        kind, rows = self._backbone.resolve(Backbone), self.schedule.rows
        return kind.complete(replace(trial, lr=None), rows, encoder.sizes, rows / _SHRINKING)

    def complete(self, trial: Trial, encoder: Encoder) -> Trial:
        """With defaults for what the trial leaves open."""
        full = self.offline(trial, encoder)
        return replace(full, lr=trial.lr or self.kind.usual_lr(full.lr or 0.0, self.schedule))

    def build(
        self, encoder: Encoder, trials: Sequence[Trial], shapes_only: bool = False
    ) -> StreamMethod:
        stack = Setup(encoder, self.curve, trials, self._backbone, shapes_only)
        with seeded(trials[0].seed):
            method = self.method.build(StreamMethod, stack, self.schedule)
        stack.adopt(method)
        return method.eval()

    def trials_per_stack(self, encoder: Encoder) -> int:
        method = self.build(encoder, [self.complete(Trial(), encoder)], shapes_only=True)
        if not method.stack.is_stackable(method):
            return 1
        # The weights, their gradient and Adam's two moments, and a copy while they grow.
        return max(int(_STACK_BYTES / 32 / sum(each.numel() for each in method.parameters())), 1)


class Learner:
    """A stack of trials that has learned everything before some moment.

    Args:
        sparse: For each table of embeddings, whether its gradients are sparse. Pre-training fixes
            that, since the size that a table will reach is not known.
    """

    def __init__(
        self, blueprint: Blueprint, encoder: Encoder, trials: Sequence[Trial], sparse: list[bool]
    ) -> None:
        self.blueprint, self.sparse = blueprint, sparse
        self.method = method = blueprint.build(encoder, trials)
        for table, is_sparse in zip(_tables(method), sparse, strict=True):
            table.sparse = is_sparse
        self.optimiser = method.configure_optimizers()
        self._has_stock_layers = not method.stack.is_stackable(method)
        self._scoring_rows = rows_at_once(method)

    @classmethod
    def pretrained(
        cls,
        blueprint: Blueprint,
        encoder: Encoder,
        trials: Sequence[Trial],
        log: Timeline,
        codes: Codes,
        epochs: int | None,
    ) -> "Learner":
        """Fitted to the history by Adam, at a rate that falls linearly from the offline one."""
        schedule, trials = blueprint.schedule, [blueprint.complete(t, encoder) for t in trials]
        tables = _tables(blueprint.build(encoder, trials, shapes_only=True))
        for table in tables:
            table.expect_batches_of(schedule.batch_size)
        self = cls(blueprint, encoder, trials, [table.sparse for table in tables])
        method, history = self.method, self.method.history(log)
        past = StreamMethod.history(method, log)
        weight = log.weight[past.clicks]
        method.start_at(
            float(weight @ past.columns["positive"] / (weight @ past.columns["arrived"]))
        )
        if not len(history.clicks):
            return self

        size = min(schedule.batch_size, max(usual_batch_size(len(history.clicks)), 2))
        per_epoch = math.ceil(len(history.clicks) / size)
        updates = epochs * per_epoch if epochs else max(_EPOCHS * per_epoch, _LEAST_UPDATES)
        lr = blueprint.offline(trials[0], encoder).lr or 0.0
        optimiser = method.adam(
            torch.full((len(trials),), lr), len(history.clicks) / per_epoch, StackedAdam
        )
        batches = (
            b for n in count() for b in self._batches(history, log, codes, size, (0, n), [method])
        )
        for done, batch in enumerate(islice(batches, updates)):
            for group in optimiser.param_groups:
                group["lr"] = lr * (1 - done / updates)
            (method.history_loss(batch) * batch["weight"]).sum().backward()
            optimiser.step_and_clear()
        method.eval()
        size = min(size, len(history.clicks) // _LEAST_BATCHES + 2)
        method.on_pretrained(self.optimiser, self._batches(history, log, codes, size, (0, 0), []))
        return self

    def state(self) -> Arrays:
        return dump_state(self.method, self.optimiser)

    def load(self, state: Arrays, sizes: Sequence[int]) -> "Learner":
        """Takes the state of a learner whose fields had these sizes."""
        load_state(self.method, self.optimiser, state, sizes, self.method.stack.encoder.sizes)
        return self

    def grown(self, encoder: Encoder) -> "Learner":
        stack = self.method.stack
        larger = Learner(self.blueprint, encoder, stack.trials, self.sparse)
        return larger.load(self.state(), stack.encoder.sizes)

    def logits(self, codes: Codes) -> Floats:
        """`(rows, trials)`."""
        size = self._scoring_rows
        parts = (codes[start : start + size] for start in range(0, len(codes), size))
        return np.concatenate([self.method.logits(as_tensor(part)) for part in parts])

    def learn(self, log: Timeline, codes: Codes, begin: int, end: int) -> int:
        """Makes one pass over the rows that enter in a step, and returns how many they are."""
        method, schedule = self.method, self.method.schedule
        entries, draw = (
            method.entering(log, begin, end),
            (1, (begin - schedule.start) // schedule.step),
        )
        method.on_step_start(self.optimiser)
        for batch in self._batches(entries, log, codes, schedule.batch_size, draw, method.heads):
            method.training_step(batch).backward()
            self.optimiser.step_and_clear()
        return len(entries.clicks)

    def _batches(
        self,
        entries: Entries,
        log: Timeline,
        codes: Codes,
        size: int,
        draw: tuple[int, int],
        learning: Sequence[torch.nn.Module],
    ) -> Iterator[Columns]:
        """In an order, and with dropout masks, that follow from the seed and `draw` alone.

        Args:
            learning: The parts that are in training mode meanwhile.
        """
        method, rows = self.method, len(entries.clicks)
        seed = method.stack.trials[0].seed, *draw
        parts: Sequence[Index | slice] = [slice(None)] if rows else []
        if rows > size:
            order = np.random.default_rng(seed).permutation(rows)
            parts = np.array_split(order, math.ceil(rows / size))
        if self._has_stock_layers:
            torch.default_generator.manual_seed(int(np.random.default_rng(seed).integers(2**62)))
        for part in parts:
            clicks = entries.clicks[part]
            if self._has_stock_layers:  # Batch normalisation cannot train on one row.
                for module in learning:
                    module.train(len(clicks) > 1)
            columns = {name: values[part] for name, values in entries.columns.items()}
            columns["weight"] = log.weight[clicks] / np.float32(method.schedule.mean_weight)
            tensors = {name: torch.from_numpy(values[:, None]) for name, values in columns.items()}
            yield tensors | {"codes": as_tensor(codes.take(clicks, 0))}
            if self._has_stock_layers:
                method.eval()


def _tables(method: StreamMethod) -> list[Embedding]:
    return [layer for layer in method.modules() if isinstance(layer, Embedding)]
