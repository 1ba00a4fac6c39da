"""Starts an engine on a Ray cluster, and closes it before the connection goes."""

from __future__ import annotations

import atexit
import weakref

from envpool_svc.engine._engine import Engine
from envpool_svc.engine.config import Options, Plan
from envpool_svc.engine.transports.ray import Needs
from envpool_svc.engine.transports.ray.cluster import Cluster

_engines: weakref.WeakSet[Engine] = weakref.WeakSet()


def cluster_engine(plan: Plan, options: Options, needs: Needs) -> Engine:
    """Return an engine whose workers run on the connected Ray cluster."""
    cluster = Cluster(plan.recipe(), plan.shares, options, needs)
    _engines.add(engine := Engine(cluster, options))
    return engine


# Registered after Ray's own handler, and so run before it: envs can be closed only while connected.
@atexit.register
def _close_all() -> None:
    for engine in list(_engines):
        engine.close(deliver_warnings=False)
