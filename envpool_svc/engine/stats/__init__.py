"""Counts, times and traces."""

from envpool_svc.engine.stats._stats import Phase, Spread, Stats
from envpool_svc.engine.stats._timeline import Timeline
from envpool_svc.engine.stats._trace import Trace
