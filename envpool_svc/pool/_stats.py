"""Stats that release 0.1 pickled name this module as their home."""

from envpool_svc.stats import EnvStats, NodeStats, Phase, Spread, Stats, WorkerStats

__all__ = ["EnvStats", "NodeStats", "Phase", "Spread", "Stats", "WorkerStats"]
