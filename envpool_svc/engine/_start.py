"""Chooses the transport, and starts an engine on it."""

from __future__ import annotations

from envpool_svc.engine._engine import Engine
from envpool_svc.engine._local import Local
from envpool_svc.engine._options import Options, Plan
from envpool_svc.engine._transport import Transport


def start(plan: Plan, options: Options) -> Engine:
    """Return an engine with its envs built."""
    return Engine(_transport(plan, options), options)


def _transport(plan: Plan, options: Options) -> Transport:
    if plan.num_workers:
        return Local(plan.recipe(), plan.shares, options)
    if options.step_timeout is not None or options.max_restarts:
        raise ValueError("step_timeout and max_restarts need worker processes, but num_workers is 0")
    # Imported only here, because they import Gymnasium, which changes the warning filters.
    from envpool_svc.engine._inprocess import InProcess
    from envpool_workers._factories import Factories

    factories = Factories(plan.factories.__getitem__, lambda at: dict(plan.kwargs[at]), plan.choices)
    return InProcess(factories, plan.num_envs, plan.worker_init)
