"""Click logs: reading them, cutting them at a point in time, and simulating them."""

from defcvr.data.logs.criteo import CriteoSource
from defcvr.data.logs.log import LogSource
from defcvr.data.logs.source import ClickSource
from defcvr.data.logs.synthetic import SyntheticLogSource
from defcvr.data.logs.views import Groups, Span

__all__ = ["ClickSource", "CriteoSource", "Groups", "LogSource", "Span", "SyntheticLogSource"]
