"""The settings that may differ between the trials of one fit."""

from dataclasses import dataclass

from defcvr.config.settings import Natural, NonNegative, Positive, Settings


@dataclass
class Trial(Settings):
    """One point of a grid. What is left as None is set from the backbone and the data's size.

    Attributes:
        seed: Draws the initial weights.
        weight_decay: Adds `weight_decay / 2 * |w| ** 2` to the mean loss, for the CVR model.
        factor_penalty: How many times harder embeddings are penalised than biases.
        delay_weight_decay: The same as `weight_decay`, for the delay model.
        imputation_weight_decay: Likewise for the imputation model; by default `weight_decay`.
    """

    seed: Natural = 0
    lr: Positive | None = None
    weight_decay: NonNegative | None = None
    factor_penalty: NonNegative | None = None
    delay_weight_decay: NonNegative | None = None
    imputation_weight_decay: NonNegative | None = None
