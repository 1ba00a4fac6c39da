"""The transport for `num_workers=0` with `concurrent=True`: a worker's event loop, on a thread."""

from __future__ import annotations

import asyncio
import collections
import contextlib
import logging
import queue
import threading
from collections.abc import Callable
from typing import Any

from envpool_svc.common import unpickle
from envpool_svc.engine.transports._base import Event, Transport
from envpool_svc.engine.transports.inprocess import InProcess
from envpool_svc.protocol import Rows, segment
from envpool_svc.protocol.messages import Close, Timeouts
from envpool_svc.runner.concurrent import ConcurrentRunner, StepCommand
from envpool_svc.runner.factories import Factories

_log = logging.getLogger("envpool_svc")

_LONGEST_WAIT_SECONDS = 0.05  # After that, a waiting call sees whether another thread has closed the pool.


class ConcurrentInProcess(InProcess):
    """One share with every env. Commands go to the event loop, and its news comes back through a queue."""

    def __init__(
        self,
        factories: Factories,
        num_envs: int,
        worker_init: Callable[[], object] | None,
        close_seconds: float,
    ) -> None:
        super().__init__(factories, num_envs, worker_init)
        self._close_seconds = min(close_seconds, threading.TIMEOUT_MAX)
        # This is not a SimpleQueue, whose `get` with a short timeout can wait for ever on Python 3.10.
        self._news: collections.deque[Any] = collections.deque()
        self._wakeup = threading.Lock()
        started: queue.SimpleQueue[Callable[[Any], object]] = queue.SimpleQueue()

        async def serve() -> None:
            status, loop = memoryview(bytearray(segment.STATUS_BYTES)).cast("d"), asyncio.get_running_loop()
            prepare = worker_init or (lambda: None)
            runner = ConcurrentRunner(
                factories, status, self._post, self._map_table, Timeouts(), prepare, load=unpickle
            )
            started.put(lambda command: loop.call_soon_threadsafe(runner.submit, [command]))
            await runner.run()

        # The envs' threads inherit `daemon`, so a pool that is left open cannot keep the program from ending.
        self._thread = threading.Thread(target=asyncio.run, args=(serve(),), name="envpool-envs", daemon=True)
        self._thread.start()
        self._submit = started.get()

    def step(self, rows: Rows, mode: int) -> None:
        self._submit(StepCommand(mode, None if rows is None else rows.tolist()))

    def _send(self, worker: int, request: Any) -> None:
        self._submit(request)

    def receive(self, timeout: float, max_in_flight: int = -1) -> list[Event]:
        # A wake-up for news that was taken already is used up first.
        self._wakeup.acquire(blocking=False)
        if not self._news:
            self._wakeup.acquire(timeout=min(timeout, _LONGEST_WAIT_SECONDS))
        return [(0, self._news.popleft()) for _ in range(len(self._news))]

    def _post(self, messages: list[Any]) -> None:
        self._news.extend(messages)
        with contextlib.suppress(RuntimeError):  # It is released already.
            self._wakeup.release()

    def idle(self, timeout: float, waker: int) -> None:
        if not self._news:
            Transport.idle(self, timeout, waker)

    def close(self) -> list[Event]:
        self._submit(Close())
        self._thread.join(self._close_seconds)
        if self._thread.is_alive():
            _log.warning("Some envs did not close within %g s. Their threads go on.", self._close_seconds)
        return self.receive(0)
