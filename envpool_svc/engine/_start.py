"""Chooses the transport, and starts an engine on it."""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import importlib.util
import weakref
from typing import Any

from envpool_svc.engine._engine import Engine
from envpool_svc.engine.config import Options, Plan
from envpool_svc.engine.transports import Transport
from envpool_svc.engine.transports.local import Local
from envpool_svc.engine.transports.ray import Needs

_on_ray: weakref.WeakSet[Engine] = weakref.WeakSet()


def start(plan: Plan, options: Options, device: Any, sync_timing: bool) -> Engine:
    """Return an engine with its envs built. See `AsyncEnvPool` for the last two arguments."""
    crashes = None
    if options.record_crashes not in (False, None):
        if options.cluster:
            raise ValueError(
                "record_crashes needs workers on this machine, so it does not go with cluster='ray'"
            )
        from envpool_svc.engine._crashes import Crashes

        crashes = Crashes(plan, options.record_crashes)
    try:
        with contextlib.ExitStack() as building:
            engine = Engine(_transport(plan, options, building), options, crashes, device, sync_timing)
    except BaseException:
        if crashes:
            crashes.close()
        raise
    if options.cluster:
        _on_ray.add(engine)
        # Envs can be closed only while Ray is connected. The handler that is registered last runs first.
        atexit.unregister(_close_on_ray)
        atexit.register(_close_on_ray)
    return engine


def _cluster(plan: Plan, options: Options) -> Transport:
    if not plan.num_workers:
        raise ValueError("cluster='ray' needs worker processes, but num_workers is 0")
    needs = Needs(options.cluster_resources)
    if not importlib.util.find_spec("ray"):
        raise ModuleNotFoundError("cluster='ray' needs Ray. Run: pip install 'envpool-svc[ray]'", name="ray")
    from envpool_svc.engine.transports.ray.cluster import Cluster

    # The hosts get the options, and the caller's mapping may be of a kind that does not pickle.
    return Cluster(plan.recipe(), plan.shares, dataclasses.replace(options, cluster_resources=None), needs)


def _close_on_ray() -> None:
    for engine in list(_on_ray):
        engine.close(deliver_warnings=False)


def _transport(plan: Plan, options: Options, building: contextlib.ExitStack) -> Transport:
    if options.cluster:
        return _cluster(plan, options)
    if options.cluster_resources is not None:
        raise ValueError("cluster_resources needs cluster='ray'")
    if plan.num_workers:
        return Local(plan.recipe(), plan.shares, options)
    if options.step_timeout is not None or options.max_restarts:
        raise ValueError("step_timeout and max_restarts need worker processes, but num_workers is 0")
    if options.close_timeout not in ("auto", None):
        raise ValueError("close_timeout needs worker processes, but num_workers is 0")
    # Imported only here, because it imports Gymnasium, which changes the warning filters.
    from envpool_svc.engine.transports.inprocess import ConcurrentInProcess, InProcess

    kind = ConcurrentInProcess if options.concurrent else InProcess
    return kind(*plan.in_process(building), plan.num_envs, options)
