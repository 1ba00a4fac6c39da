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
from typing import Any, Protocol, TypeVar

from envpool_svc.common import remedies
from envpool_svc.engine._reports import again
from envpool_svc.engine._states import INTERRUPTED
from envpool_svc.engine._supervisor import Supervisor
from envpool_svc.errors import EnvPoolError, PoolStateError

# After a first fault, others get this long to finish or to fail alike, so that one error tells all.
_FAULT_GRACE_SECONDS = 0.5
_DEATH_GRACE_SECONDS = 0.1

_Result = TypeVar("_Result")
_lifecycles: weakref.WeakSet[Lifecycle] = weakref.WeakSet()


class Background(Protocol):
    """A rollout that the workers run between the caller's calls. `is_open` says that a stream wants it."""

    is_open: bool

    def wait(self) -> None:
        """Wait until it is over, inside a call that has begun."""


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
        self.background: Background | None = None
        self._supervisor, self._states = supervisor, supervisor.states
        self._holder = ""  # The call that is inside `hold`.
        self._must_close = False
        self._is_closed = False
        # Held while the workers end. A call in another thread may get to that first, and `close` then waits.
        self._closing = threading.RLock()
        _lifecycles.add(self)

    def begin(self, beside_stream: bool = False) -> None:
        """Begin a call, after any rollout that the workers are running. An open stream refuses most calls."""
        if self.unusable or self._busy or self.background:
            self.require_usable()
            if background := self.background:
                if background.is_open and not beside_stream:
                    raise PoolStateError("A stream is open, and it has the envs. Close the stream first.")
                self._busy, self.background = True, None
                background.wait()
                self._busy, self.background = True, background if background.is_open else None
        self._busy = True

    def end(self) -> None:
        """End a call, with the bookkeeping in order, and close if a signal handler has asked for that."""
        self._busy = False
        if self._must_close:
            self._close_if_asked()

    def hold(self, call: str, function: Callable[..., _Result], *arguments: Any) -> _Result:
        """Return `function(*arguments)`. Meanwhile no policy or signal handler may step or reset an env."""
        with self.lock:
            self.require_usable()
            outer, self._holder = self._holder, call
            try:
                return function(*arguments)
            finally:
                self._holder = outer
                self._close_if_asked()

    def require_free(self) -> None:
        """Raise if this call comes from inside one that holds the envs."""
        # Ctrl-C may have kept `hold` from clearing its mark, so only the stack is believed.
        if self._holder and self._is_reentered():
            raise PoolStateError(
                f"A policy or a signal handler cannot step, reset or load the envs during {self._holder}. "
                "Set a flag there, and make the call afterwards."
            )
        self._holder = ""

    def require_usable(self) -> None:
        """Raise if the pool is closed or broken. If the last call never reached `end`, all must be reset."""
        if not (self.unusable or self._busy):
            return
        self._close_if_asked()
        if self.unusable:
            raise again(self.unusable)
        if self._is_reentered():
            raise PoolStateError(
                "A signal handler cannot use the pool during another call. Set a flag there."
            )
        self._states.stored[:], self.background = INTERRUPTED, None
        self._supervisor.start_over()
        self.end()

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
        with self._closing:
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
        # The threads that held the old locks do not exist here.
        self.lock, self._closing = threading.RLock(), threading.RLock()
        self._is_closed = True
        self.unusable = PoolStateError("This pool belongs to the process that made it, not to a fork of it.")

    def _end_workers(self) -> None:
        has_lock = self.lock.acquire(timeout=1)
        try:
            with self._closing:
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
