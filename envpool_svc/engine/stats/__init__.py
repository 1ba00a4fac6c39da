"""Counts, times and traces. Nothing here is public."""

from envpool_svc.engine.stats._figures import EnvStats, NodeStats, Phase, Spread, WorkerStats
from envpool_svc.engine.stats._meters import warn_if_records_differ
from envpool_svc.engine.stats._stats import Stats
from envpool_svc.engine.stats._timeline import Timeline

__all__ = [
    "EnvStats",
    "NodeStats",
    "Phase",
    "Spread",
    "Stats",
    "Timeline",
    "WorkerStats",
    "warn_if_records_differ",
]
