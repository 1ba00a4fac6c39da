"""Where the parent's time goes."""

from __future__ import annotations

import contextlib
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any, TypeVar, cast

import numpy as np

from envpool_svc.common import wait_for_device
from envpool_svc.engine import Engine
from envpool_svc.engine.stats._meters import Meters
from envpool_svc.engine.stats._phases import CALL_WIDTH, LOCKSTEP, SEND, Phases
from envpool_svc.engine.stats._stats import Stats
from envpool_svc.engine.stats._trace import Trace
from envpool_svc.errors import EnvPoolError, PoolStateError

_Transfer = TypeVar("_Transfer", bound=Callable[..., object])

_MAX_CALLS = 2048
_MAX_TRANSFERS = 8 * _MAX_CALLS


class Timeline:
    """Takes the time stamps of each stepping call, and works on them later, in bulk.

    Stamps come from `now`, and calls are recorded in order, under the engine's lock. `stats` needs
    no such lock.
    """

    def __init__(self, engine: Engine, device: Any, sync: bool) -> None:
        self.now: Callable[[], float] = _synchronised_clock(device) if sync else perf_counter
        self._engine = engine
        self._meters = Meters(engine)
        self._phases = Phases()
        self._calls: list[float] = []  # Flat, with CALL_WIDTH numbers a call.
        self._transfers: deque[tuple[float, float]] = deque(maxlen=_MAX_TRANSFERS)
        self._fold_at = 1  # The first call is folded at once, since it starts the clock.
        self._trace: Trace | None = None
        # Re-entrant, since a signal handler may ask for stats.
        self._lock = threading.RLock()

    def record(self, began: float, sent: float, arrived: float, ended: float, kind: float = LOCKSTEP) -> None:
        """Record a lockstep call: dispatch, then waiting, then gathering."""
        calls = self._calls
        calls += (kind, began, sent, arrived, ended)
        if len(calls) >= self._fold_at:
            self._fold()

    def record_send(self, began: float, sent: float) -> None:
        """Record a dispatch."""
        self.record(began, sent, sent, sent, SEND)

    def record_recv(self, began: float, arrived: float, ended: float, rows: int) -> None:
        """Record a first-ready batch of `rows`, or with 0 a wait that brought none."""
        self.record(began, began, arrived, ended, rows)

    def add_policy_time(self, worker: int, seconds: float) -> None:
        """Record how long a worker has run the policy in a rollout."""
        self._meters.policy_seconds[worker] += seconds

    def timed_transfer(self, transfer: _Transfer) -> _Transfer:
        """Return `transfer`, with its time counted as device transfer."""
        now, transfers = self.now, self._transfers

        def timed(*args: Any) -> object:
            began = now()
            result = transfer(*args)
            transfers.append((began, now()))
            return result

        return cast("_Transfer", timed)

    def stats(self, reset: bool = False) -> Stats:
        """Return the stats so far, and with `reset` start afresh. It works in any state of the pool."""
        with self._lock:
            self._fold()
            phases = self._phases
            if reset:
                self._phases, self._fold_at = Phases(), 1
            return self._meters.stats(phases.seconds, phases.summary(), phases.batch_sizes(), reset)

    @contextlib.contextmanager
    def trace(self, path: str | os.PathLike[str]) -> Iterator[None]:
        """Record the block, and write it to `path` however it ends.

        Raises:
            OSError: `path` cannot be written. The block does not run.
            PoolStateError: the pool is closed, or is being traced already.
        """
        engine = self._engine
        with contextlib.ExitStack() as stack:
            with engine.lock:
                engine.require_usable()
                if self._trace:
                    raise PoolStateError("This pool is being traced already. End that trace first.")
                file = stack.enter_context(open(os.fspath(path), "w", encoding="utf-8"))
                self._fold()
                self._trace = trace = Trace(engine.supervisor.shares)
                stack.callback(trace.write, file)
                stack.callback(self._end_trace, engine.supervisor.on_span)
                engine.supervisor.on_span = trace.add_span
                engine.configure(spans=True)
            yield

    def _end_trace(self, on_span: Callable[..., None]) -> None:
        with self._engine.lock:
            self._fold()
            self._trace, self._engine.supervisor.on_span = None, on_span
            # A pool that is closed or broken has no workers left to tell.
            with contextlib.suppress(EnvPoolError):
                self._engine.configure(spans=False)

    def _fold(self) -> None:
        with self._lock:
            # Another thread may append meanwhile, so only what was read is removed.
            if not (stamps := self._calls[:]):
                return
            del self._calls[: len(stamps)]
            if self._fold_at == 1:
                self._fold_at = _MAX_CALLS * CALL_WIDTH
                self._meters.start_clock()
            calls = np.array(stamps, np.float64).reshape(-1, CALL_WIDTH)
            ended, pending, transfers = float(calls[-1, -1]), self._transfers, []
            while pending and pending[0][1] <= ended:
                transfers.append(pending.popleft())
            self._phases.add(calls, np.array(transfers).reshape(-1, 2))
            if self._trace:
                self._trace.add_calls(calls.tolist(), transfers)


def _synchronised_clock(device: Any) -> Callable[[], float]:
    # The policy of a pool on the CPU may still run on the current CUDA device.
    awaited = None if str(device) == "cpu" else device

    def now() -> float:
        wait_for_device(awaited)
        return perf_counter()

    return now
