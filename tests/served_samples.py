"""A model with every NumPy part. Its large random weights show a wrong code at once."""

from dataclasses import replace
from functools import cache

import numpy as np

import defcvr
from defcvr.cohorts.level import Level, Track
from defcvr.data.curve import estimate_curve
from defcvr.data.encoder import HOUR_OF_DAY, WEEKDAY, Attribute, Categorical, Encoder, Numeric
from defcvr.data.table import Clock
from defcvr.serving.factors import Factors
from defcvr.serving.hazards import ProportionalHazards
from defcvr.serving.members import Additive
from defcvr.serving.predictor import Predictor
from defcvr.serving.trees import Features, Tree, Trees
from defcvr.serving.vectors import FieldVectors

ENCODER = Encoder(
    (
        Categorical("campaign", ("a", "A", "7", "007", "true", "Zürich", "9.5", "NA"), ("rare",)),
        Categorical("user_id", tuple(map(str, range(20)))),
        Numeric("price", (-1.0, 0.1, 9.5, 1000.0)),
    ),
    (Attribute("side", 1, tuple(code % 5 for code in range(23))),),
    fine=(Numeric("price", tuple(np.linspace(-2, 20, 45).tolist())),),
    cycles=(HOUR_OF_DAY, WEEKDAY),
    time_column="clicked_at",
)


@cache
def whole_model(window=14.0):
    """The encoder has gained the campaign `later` since the members were trained."""
    random, sizes = np.random.default_rng(0), [column.size for column in ENCODER.columns]

    def additive(*places):
        return Additive(-0.5, {p: random.normal(0, 0.3, [sizes[at] for at in p]) for p in places})

    def vectors(width):
        table = random.normal(0, 0.3, (sum(ENCODER.sizes), width)).astype(np.float32)
        return FieldVectors(table, ENCODER.sizes)

    def tree():
        """It splits on the price, then on the campaign or on the user."""
        limit, missing_left = random.integers([[3], [0]], [[48], [2]], (2, 3))
        categories = np.append(*(random.choice(size, 4, replace=False) for size in sizes[:2]))
        parts = [2, 0, 1], limit, missing_left, [0, 4, 4], categories, [1, -1, -3], [2, -2, -4]
        return Tree(*(np.array(part, np.int32) for part in parts), random.normal(0, 0.2, 4))

    delays, elapsed = random.exponential([[3], [20]], (2, 3000))
    seen = delays < elapsed.clip(max=window)
    curve = estimate_curve(np.where(seen, delays, np.nan), elapsed, Clock(window, 1 / 86_400))
    members = (
        additive((0,), (1,), (2,), (3,), (0, 1), (4,), (5,), (6,)),
        Factors(vectors(4), 0.7),
        Trees(Features.of(ENCODER), 0.2, tuple(tree() for _ in range(12))),
    )
    hazard = random.uniform(0.05, 0.5, (3, 2))
    delay = ProportionalHazards(np.array([0, 0.5, 4]), hazard, vectors(2), curve.clock.maturity)
    common = Track.of([1, 5, 30], [0.3, -0.2, 0])
    own = Track.of([0.5, 9], [[0.4, 0], [-0.6, 0.1]], 0, [5, 3])
    campaign, *others = ENCODER.inputs
    encoder = replace(ENCODER, inputs=(campaign.grown(["later"]), *others))
    return Predictor(encoder, curve, members, delay, Level((common, own)), (additive((0,), (2,)),))


def in_api(model, zone=None, **reading):
    """As `defcvr.load` would give it, had training read its log with these settings."""
    wrapped, encoder = defcvr.CVRModel(), replace(model.encoder, zone=zone)
    wrapped.model_ = replace(model, encoder=encoder, about={"reading": reading})
    return wrapped
