"""The counterfactual deadline: learning about delays by pretending that the log ended earlier."""

from dataclasses import dataclass

import numpy as np
import torch

from defcvr.data.curve import DelayCurve
from defcvr.data.earlier import EarlierCutoff
from defcvr.data.encoder import Encoder, Numeric
from defcvr.data.table import Flags, Floats, Index, Table
from defcvr.system.progress import progress
from defcvr.system.threads import lightgbm_threads

_MOST_ROWS = 300_000
"""A weight model learns from a sample of at most this size."""
_MOST_TREES = 80
"""Every row has to be scored by every tree, which on a large log takes longer than training."""
_CHUNK = 500_000
_PAPER_SETTINGS = {
    "objective": "binary",
    "num_leaves": 63,
    "max_depth": 6,
    "lambda_l1": 0.01,
    "lambda_l2": 3,
    "min_data_in_leaf": 100,
    "min_sum_hessian_in_leaf": 5,
}


@dataclass(frozen=True)
class WeightModels:
    """The two LightGBM models of Yasui et al. (2020).

    Attributes:
        trees: For the positives' model and the negatives'. None stops each on held-out rows.
    """

    encoder: Encoder
    curve: DelayCurve
    learning_rate: float
    trees: list[int] | None

    def arrived(self, replay: EarlierCutoff) -> Floats:
        """For converted rows, the chance that a conversion has come by now; 1 for the others."""
        converted = replay.table.converted
        return self._estimate(replay, replay.kept & converted, converted, 0)

    def truly_negative(self, replay: EarlierCutoff) -> Floats:
        """For unconverted rows, the chance that no conversion will come; 1 for the others."""
        waiting = ~replay.table.converted
        return self._estimate(replay, (replay.kept & waiting) | replay.missed, waiting, 1)

    def _estimate(self, replay: EarlierCutoff, learn: Flags, apply: Flags, which: int) -> Floats:
        """Learns whether a label was right at the pretended time, and predicts at the real one."""
        threads = lightgbm_threads(torch.get_num_threads())
        import lightgbm

        table, maturity = replay.table, self.curve.clock.maturity
        result = np.ones(len(table), np.float32)
        rows = np.flatnonzero(learn & (table.elapsed - replay.deadline < maturity))
        rows = np.random.default_rng(0).permutation(rows)[:_MOST_ROWS]
        if not replay.missed[rows].any():
            return result
        weight = table.population_weight()
        categorical = [
            place
            for place, field in enumerate(self.encoder.fields)
            if not isinstance(field, Numeric) and field.size <= 256
        ]

        def dataset(part: Index) -> lightgbm.Dataset:
            return lightgbm.Dataset(
                _inputs(table, part, replay.deadline),
                ~replay.missed[part],
                weight=None if weight is None else weight[part] / weight[rows].mean(),
                categorical_feature=categorical,
            )

        settings = _PAPER_SETTINGS | {
            "learning_rate": self.learning_rate,
            "num_threads": threads,
            "deterministic": True,
            "force_col_wise": True,
            "verbose": -1,
        }
        with progress("Fitting a weight model"):
            if self.trees or len(rows) < 50:
                model = lightgbm.train(settings, dataset(rows), (self.trees or [50, 50])[which])
            else:
                held, rest = np.split(rows, [len(rows) // 5])
                stop = lightgbm.early_stopping(10, verbose=False)
                model = lightgbm.train(
                    settings, dataset(rest), _MOST_TREES, [dataset(held)], callbacks=[stop]
                )
        open_rows = np.flatnonzero(apply & (table.elapsed < maturity))
        with progress("Weighting rows", len(open_rows)) as advance:
            for start in range(0, len(open_rows), _CHUNK):
                part = open_rows[start : start + _CHUNK]
                result[part] = model.predict(_inputs(table, part, 0.0), num_threads=threads)
                advance(len(part))
        return result


def _inputs(table: Table, rows: Index, earlier: float) -> Floats:
    """The codes, the elapsed time, and its hour of the day."""
    elapsed = table.elapsed[rows] - np.float32(earlier)
    return np.column_stack([table.codes(rows).astype(np.float32), elapsed, elapsed % 1 * 24 // 1])
