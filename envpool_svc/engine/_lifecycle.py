"""Whether an engine may be used, and the one wait that notices when it no longer may."""

from __future__ import annotations

import inspect
import itertools
import math
import os
import threading
import traceback
import weakref
from collections.abc import Callable
from time import monotonic
from typing import Any

from envpool_svc.common import remedies
from envpool_svc.engine._reports import again
from envpool_svc.engine._supervisor import Supervisor
from envpool_svc.errors import EnvPoolError, PoolStateError

# After a first fault, others get this long to finish or to fail alike, so that one error tells all.
_FAULT_GRACE_SECONDS = 0.5
_DEATH_GRACE_SECONDS = 0.1

_lifecycles: weakref.WeakSet[Lifecycle] = weakref.WeakSet()


class Lifecycle:
    """The engine's life cycle, which Ctrl-C, a signal handler, another thread or a fork can cut into.

    Attributes:
        lock: held by the engine's callers.
        unusable: what every call raises from now on, if the pool is closed or broken.
        on_close: functions to call once the workers have ended.
    """

    def __init__(self, supervisor: Supervisor) -> None:
        self.lock = threading.RLock()
        # Set while a call changes the bookkeeping. If the next call finds it set, that one was cut short.
        self._busy = False
        self.unusable: EnvPoolError | None = None
        self.on_close: list[Callable[[], None]] = []
        self._supervisor = supervisor
        self._must_close = False
        self._is_closed = False
        _lifecycles.add(self)

    def end(self) -> None:
        """End a call, with the bookkeeping in order, and close if a signal handler has asked for that."""
        self._busy = False
        if self._must_close:
            self._close_if_asked()

    def _close_if_asked(self) -> None:
        """End the workers if a signal handler has asked for that, and its call is no longer under way."""
        if self._must_close and not self._is_reentered():
            self._end_workers()

    def _wait_until(
        self, missing: Callable[[], int] | None, watched: Any = (), deadline: float = math.inf
    ) -> None:
        """Wait until nothing is missing, `deadline`, or soon after one of the envs `watched` fails.

        `missing` says how many more steps must finish at the least. By default, all in flight must.
        A fault that the pool cannot get past is raised.
        """
        supervisor, max_in_flight = self._supervisor, 0
        while not (supervisor.deaths or supervisor.fatal or self.unusable):
            if missing:
                # This is counted first, so that a step that finishes meanwhile wakes us early and never late.
                in_flight = supervisor.tickets.count_in_flight()
                if (needed := missing()) <= 0:
                    break
                max_in_flight = in_flight - needed
            elif supervisor.tickets.all_done():
                break
            now = monotonic()
            if supervisor.faults and not supervisor.faults.keys().isdisjoint(watched):
                deadline, watched = min(deadline, now + _FAULT_GRACE_SECONDS), ()
            if now >= deadline:
                break
            supervisor.pump(deadline - now, max_in_flight)
        if not self.unusable and (supervisor.deaths or supervisor.fatal):
            self.unusable = supervisor.fatal or self._death_error()
        if self._must_close:
            self._end_workers()
        if self.unusable:
            raise again(self.unusable)

    def close(self, deliver_warnings: bool = True) -> None:
        """End the workers. A call that waits in another thread raises PoolStateError."""
        if self._is_closed:
            return
        self.unusable, self._must_close = PoolStateError("The pool is closed."), True
        # From a signal handler, this is left to the call that was interrupted.
        if not self._is_reentered():
            self._end_workers()
            if deliver_warnings:
                self._supervisor.warnings.deliver()

    def _disown(self) -> None:
        """Leave the workers to the parent, in a forked child."""
        self.lock = threading.RLock()  # The thread that held the old one does not exist here.
        self._is_closed = True
        self.unusable = PoolStateError("This pool belongs to the process that made it, not to a fork of it.")

    def _end_workers(self) -> None:
        has_lock = self.lock.acquire(timeout=1)
        try:
            if not self._is_closed:
                self._is_closed = True
                self._supervisor.close()
        finally:
            if has_lock:
                self.lock.release()
            while self.on_close:
                self.on_close.pop()()

    def _is_reentered(self) -> bool:
        """Whether another call of this engine is further down this thread's stack."""
        frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
        is_ours = (
            frame.f_globals.get("__package__") == __package__ and frame.f_locals.get("self") is self
            for frame in frames
        )
        return sum(ours for ours, _ in itertools.groupby(is_ours)) > 1

    def _death_error(self) -> EnvPoolError:
        supervisor = self._supervisor
        deadline = monotonic() + _DEATH_GRACE_SECONDS
        while len(supervisor.deaths) < len(supervisor.shares) and (left := deadline - monotonic()) > 0:
            supervisor.pump(left)
        report, deaths = supervisor.reports.death_error, supervisor.deaths
        if supervisor.layout is None:
            return report(deaths, "The pool did not start.")
        if limit := supervisor.restarts.limit:
            return remedies.advised(
                report(deaths, f"All {limit} restarts are used up."), remedies.NEW_POOL, " "
            )
        return remedies.advised(report(deaths), remedies.ALLOW_RESTARTS)


def _disown_all() -> None:
    for lifecycle in _lifecycles:
        lifecycle._disown()


os.register_at_fork(after_in_child=_disown_all)
