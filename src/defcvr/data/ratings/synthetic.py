"""Simulated ratings of any size, whose CVR and propensities are known."""

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from defcvr.config.settings import Count, Natural, NonNegative, Share
from defcvr.data.ratings.source import Pairs, Ratings, RatingsSource
from defcvr.data.table import Flags, Floats, Index
from defcvr.errors import DefcvrError
from defcvr.system.memory import require_memory

_RANK = 4
_CHUNK = 1_000_000


@dataclass
class SyntheticSource(RatingsSource):
    """The true logit is an intercept, a user effect, an item effect and a rank-4 interaction.

    Attributes:
        rows: Roughly how many pairs are observed.
        test_users: How many users rate `test_items` random items each; by default, all.
        rate: The CVR of an average user and item.
        feature_selection: The odds of being observed grow by `exp` of this for each standard
            deviation of a score that is part popularity, part true logit.
        outcome_selection: A positive is `exp` of this times as likely to be observed.
        world: Draws the truth and the observed pairs. The run's seed draws split and delays.
    """

    name: str = "synthetic"
    users: Count = 2000
    items: Count = 300
    rows: Count = 60_000
    test_users: Count | None = None
    test_items: Count = 30
    rate: Share = 0.25
    feature_selection: NonNegative = 0.5
    outcome_selection: NonNegative = 1.0
    world: Natural = 0
    credit: ClassVar[str] = "Synthetic data."

    def read(self) -> Ratings:
        testers = self.test_users or self.users
        if testers > self.users or self.test_items > self.items:
            raise DefcvrError(
                "dataset.test_users cannot exceed dataset.users, nor dataset.test_items "
                "dataset.items."
            )
        require_memory(
            100 * (self.rows + testers * self.test_items + 2 * (self.users + self.items)),
            "This synthetic data set",
            "Lower dataset.rows, dataset.users or dataset.test_users.",
        )
        random = np.random.default_rng(self.world)
        world = _World(self, random)
        chosen, propensity = self._observe(world, random)
        user = np.repeat(np.arange(testers, dtype=np.int32), self.test_items)
        # Distinct items for each user: a random start in one shuffled order.
        place = random.integers(self.items, size=(testers, 1)) + np.arange(self.test_items)
        item = random.permutation(self.items)[place.ravel() % self.items]
        cvr, label, _ = world.draw(user, item)
        users, items = np.arange(self.users), np.arange(self.items)
        return Ratings(users, items, chosen, Pairs(user, item, label), (), propensity, cvr)

    def _observe(self, world: "_World", random: np.random.Generator) -> tuple[Pairs, Floats]:
        """Offers each pair with one chance, then keeps it with the chance that the world gives."""
        pairs = self.users * self.items
        probe = np.divmod(random.integers(pairs, size=100_000), self.items)
        most = pairs * world.draw(*probe)[2].mean()
        if self.rows > most:
            raise DefcvrError(
                f"With this selection at most {int(most):,} of the {pairs:,} pairs are observed. "
                "Lower dataset.rows or the selection, or raise dataset.users or dataset.items."
            )
        offered = self.rows / most
        step = math.ceil(_CHUNK / offered)
        parts = []
        for start in range(0, pairs, step):
            size = min(step, pairs - start)
            keys = start + np.sort(random.choice(size, round(size * offered), replace=False))
            user, item = (part.astype(np.int32) for part in np.divmod(keys, self.items))
            _, label, chance = world.draw(user, item)
            kept = random.random(len(keys)) < chance
            parts.append((user[kept], item[kept], label[kept], offered * chance[kept]))
        user, item, label, propensity = map(np.concatenate, zip(*parts, strict=True))
        return Pairs(user, item, label), propensity.astype(np.float32)


class _World:
    def __init__(self, settings: SyntheticSource, random: np.random.Generator) -> None:
        self._settings, self._random = settings, random
        # Columns: effect on the logit, popularity, factors.
        self._users = random.standard_normal((settings.users, 2 + _RANK), np.float32)
        self._items = random.standard_normal((settings.items, 2 + _RANK), np.float32)

    def draw(self, user: Index, item: Index) -> tuple[Floats, Flags, Floats]:
        """Each pair's true CVR, its label, and the chance that it is kept if offered."""
        settings = self._settings
        users, items = self._users.take(user, 0), self._items.take(item, 0)
        interaction = np.einsum("ij,ij->i", users[:, 2:], items[:, 2:]) / math.sqrt(_RANK)
        signal = 0.6 * (users[:, 0] + items[:, 0]) + 0.5 * interaction
        cvr = 1 / (1 + (1 / settings.rate - 1) * np.exp(-signal))
        label = self._random.random(len(cvr)) < cvr
        score = 0.7 * signal + 0.5 * (users[:, 1] + items[:, 1])
        chance = 1 / (1 + np.exp(-settings.feature_selection * score))
        return cvr, label, chance * np.where(label, 1, math.exp(-settings.outcome_selection))
