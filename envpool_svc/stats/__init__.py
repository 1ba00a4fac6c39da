"""Counts, times and traces. Nothing here is public."""

from envpool_svc.stats._figures import EnvStats, NodeStats, Phase, Spread, WorkerStats
from envpool_svc.stats._meters import warn_if_records_differ
from envpool_svc.stats._stats import Stats
from envpool_svc.stats._timeline import Timeline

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
