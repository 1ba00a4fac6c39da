"""Counts, times and traces."""

from envpool_svc.engine.stats._stats import EnvStats, NodeStats, Phase, Spread, Stats, WorkerStats
from envpool_svc.engine.stats._timeline import Timeline
from envpool_svc.engine.stats._trace import Trace
