"""What the recipe's delay correction asks of an estimator that does not train its module."""

from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter

from defcvr.config.recipe import Recipe
from defcvr.data.dataset import Dataset
from defcvr.data.labels import eventual_rows, mature_rows
from defcvr.data.table import Table
from defcvr.estimators.base import untrained_delay


@dataclass(frozen=True)
class DelayUse:
    """The facts about a correction. Those of the usual ones are listed, which spares torch.

    Attributes:
        rows: The rows and labels to learn from.
        corrects: Whether it allows for conversions that are still to come.
        by_fields: Whether the delay may depend on the fields.
        is_likelihood: Whether `Rows` can express its loss.
    """

    rows: Callable[[Dataset], Table] = attrgetter("train")
    corrects: bool = False
    by_fields: bool = False
    is_likelihood: bool = True

    @staticmethod
    def usual(recipe: Recipe) -> "DelayUse | None":
        """That of a listed correction, which needs no module of its own built or trained."""
        for name, arguments, use in _USUAL:
            if recipe.delay.config() == {"_target_": f"defcvr.delays.{name}", **arguments}:
                return use
        return None

    @classmethod
    def of(cls, recipe: Recipe, data: Dataset) -> "DelayUse":
        if use := cls.usual(recipe):
            return use
        from defcvr.delays import Censored, Ignored, SharedCurve

        delay = untrained_delay(recipe, data)
        by_fields = delay.head is not None if isinstance(delay, Censored) else delay.corrects
        is_likelihood = isinstance(delay, Censored | SharedCurve | Ignored)
        return cls(delay.rows, delay.corrects, by_fields, is_likelihood)

    @property
    def is_mature(self) -> bool:
        return self.rows is mature_rows

    @property
    def is_oracle(self) -> bool:
        return self.rows is eventual_rows


_USUAL: list[tuple[str, dict[str, object], DelayUse]] = [
    ("Piecewise", {"bins": 64, "features": True}, DelayUse(corrects=True, by_fields=True)),
    ("SharedCurve", {}, DelayUse(corrects=True)),
    ("Ignored", {}, DelayUse()),
    ("Mature", {}, DelayUse(mature_rows)),
    ("Oracle", {}, DelayUse(eventual_rows)),
]
