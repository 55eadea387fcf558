"""A synthetic log of four campaigns whose truth is known, and things that can happen to it."""

import numpy as np
import pandas as pd

from defcvr.cohorts.clicks import Clicks, RowModel
from defcvr.cohorts.model import CohortModel
from defcvr.cohorts.pending import Pending
from defcvr.data.table import Clock, Table

FIRST_DAY = pd.Timestamp("2026-01-05")
CAMPAIGNS = {"fast": (0.15, 0.7), "main": (0.1, 2.5), "poor": (0.05, 3.0), "slow": (0.08, 9.0)}
"""Each one's rate, and the scale of its delays in days."""
SHAPES = {
    "exponential": lambda random, count: random.exponential(1, count),
    "gamma": lambda random, count: random.gamma(2.5, 0.4, count),
    "long_tail": lambda random, count: random.weibull(0.7, count),
}


class World:
    """Clicks on days 0 to `days`. `arrival` is when each converts in the end; NaN if never."""

    def __init__(self, seed=0, daily=1200, days=70, window=21, shape="gamma"):
        self.random, self.days, self.window = np.random.default_rng(seed), days, window
        self.day = np.sort(self.random.uniform(0, days, int(daily * days)))
        self.code = self.random.integers(len(CAMPAIGNS), size=len(self.day))
        self.rate, scale = np.array(list(CAMPAIGNS.values()))[self.code].T
        delay = np.full(len(scale), np.inf)
        while (late := delay > window).any():
            delay[late] = scale[late] * SHAPES[shape](self.random, late.sum())
        converts = self.random.random(len(delay)) < self.rate
        self.arrival = np.where(converts, self.day + delay, np.nan)

    def of(self, campaign):
        return self.code == list(CAMPAIGNS).index(campaign)

    def thin(self, rows, share):
        """This share of these rows' conversions never happens."""
        self.arrival[rows & (self.random.random(len(rows)) < share)] = np.nan
        return self

    def fall(self, ago, campaign=None):
        return self.thin(
            (self.day > self.days - ago) & (self.of(campaign) if campaign else True), 0.5
        )

    def outage(self, start, stop, share=1.0):
        ago = self.days - self.arrival
        return self.thin((ago < start) & (ago > stop), share)

    def sale(self, length=2):
        """Four in ten of the conversions still to come are pulled into the last days."""
        pulled = (self.arrival > self.days) & (self.random.random(len(self.day)) < 0.4)
        earliest = np.maximum(self.day[pulled], self.days - length)
        self.arrival[pulled] = self.random.uniform(earliest, self.days)
        return self

    def clump(self, size=150):
        """One order converts many of yesterday's clicks."""
        rows = np.flatnonzero(np.isnan(self.arrival) & (self.day < self.days - 1))[-size:]
        self.arrival[rows] = self.days - 0.5
        return self

    def launch(self, campaign, ago):
        kept = ~self.of(campaign) | (self.day > self.days - ago)
        for name in ("day", "code", "rate", "arrival"):
            setattr(self, name, getattr(self, name)[kept])
        return self

    def to_come(self, rows=True):
        return int(((self.arrival >= self.days) & rows).sum())

    def table(self):
        seen = self.arrival < self.days
        delay = np.where(seen, self.arrival - self.day, np.nan)
        return Table(self.code[:, None].astype(np.int32), seen, delay, self.days - self.day)

    def fitted(self, by_campaign=False):
        """The cohort model on the campaigns' usual rates and one delay curve, and its forecast."""
        table, clock = self.table(), Clock(self.window)
        curve, rates = Clicks.of(table, clock).curve, np.array(list(CAMPAIGNS.values()))[:, 0]
        rows = RowModel(lambda codes: rates[codes[:, 0]], lambda _, age: curve.arrived(age))
        clicks = Clicks.of(table, clock, None, rows)
        model = CohortModel(clicks, [0] * by_campaign)
        return model, Pending(model, clicks)

    def frame(self, stale=0.0):
        """The export on the last day, with conversions that are `stale` days behind."""

        def moments(days):
            return FIRST_DAY + pd.to_timedelta(np.floor(days * 86_400), unit="s")

        seen = np.where(self.arrival < self.days - stale, self.arrival, np.nan)
        names = np.array(list(CAMPAIGNS))[self.code]
        return pd.DataFrame(
            {"click_time": moments(self.day), "conversion_time": moments(seen), "campaign": names}
        )

    @property
    def settings(self):
        return {"categorical": ["campaign"], "window": f"{self.window}d"}


def bids(model):
    """Each campaign's predicted rate over its usual one."""
    cvr = model.predict({"campaign": list(CAMPAIGNS)})
    return {name: one / rate for (name, (rate, _)), one in zip(CAMPAIGNS.items(), cvr, strict=True)}
