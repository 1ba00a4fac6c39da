"""The transports for `num_workers=0`, which run a worker's own code in the caller's process."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import queue
import threading
from collections.abc import Callable
from time import perf_counter
from typing import Any

from envpool_svc.common import unpickle
from envpool_svc.engine.config import Options
from envpool_svc.engine.transports._base import Event, Transport, Usage, usage_of
from envpool_svc.protocol import Layout, Rows, Table, Tickets, segment
from envpool_svc.protocol.messages import Close, Stepped, Timeouts
from envpool_svc.protocol.wire import StepCommand
from envpool_svc.runner.concurrent import ConcurrentRunner
from envpool_svc.runner.factories import Factories
from envpool_svc.runner.stepping import Runner

_log = logging.getLogger("envpool_svc")

_LONGEST_WAIT_SECONDS = 0.05  # After that, a waiting call sees whether another thread has closed the pool.


class InProcess(Transport):
    """One share with every env. A step or request is carried out as it is sent."""

    def __init__(
        self, factories: Factories, prepare: Callable[[], object], num_envs: int, options: Options
    ) -> None:
        super().__init__([range(num_envs)], Tickets(range(num_envs)))
        self._options = options
        self._finish_all = self.tickets.finisher(self.shares[0])
        status = memoryview(bytearray(segment.STATUS_BYTES)).cast("d")
        self._start(factories, status, prepare)

    def _start(self, factories: Factories, status: memoryview[float], prepare: Callable[[], object]) -> None:
        self._runner = Runner(factories, status, self._emit, self._map_table, prepare, load=unpickle)

    def launch(self, worker: int, pause: float) -> None:
        self.processes[worker].pid = os.getpid()

    def allocate(self, layout: Layout) -> Table:
        self._table = super().allocate(layout)
        return self._table

    def step(self, rows: Rows, mode: int) -> None:
        stepped = self._runner.step(mode, None if rows is None else self.by_worker(rows).get(0, []))
        if stepped is None and not self._events:
            self._finish_all(perf_counter())
        elif stepped != []:
            self._emit(Stepped(stepped, perf_counter()))

    def _send(self, worker: int, request: Any) -> None:
        self._runner.handle(request)
        self._emit(None)

    def receive(self, timeout: float, max_in_flight: int = -1) -> list[Event]:
        # The thread of concurrent envs may append meanwhile, so only what was read is removed.
        events = self._events[:]
        del self._events[: len(events)]
        return events

    def usage(self) -> list[Usage | None]:
        return [usage_of(os.getpid())]

    def close(self) -> list[Event]:
        self._runner.handle(Close())
        return self.receive(0)

    def _emit(self, message: Any) -> None:
        self._events.append((0, message))

    def _map_table(self, layout: Layout, envs: range) -> Table:
        return self._table.part(slice(None))


class ConcurrentInProcess(InProcess):
    """With `concurrent=True`, steps and requests go to a worker's event loop, which runs on a thread."""

    def _start(self, factories: Factories, status: memoryview[float], prepare: Callable[[], object]) -> None:
        # This is not a SimpleQueue, whose `get` with a short timeout can wait for ever on Python 3.10.
        self._wakeup = threading.Lock()
        started: queue.SimpleQueue[Callable[[Any], object]] = queue.SimpleQueue()

        async def serve() -> None:
            loop = asyncio.get_running_loop()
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
        # A wake-up for events that were taken already is used up first.
        self._wakeup.acquire(blocking=False)
        if not self._events:
            self._wakeup.acquire(timeout=min(timeout, _LONGEST_WAIT_SECONDS))
        return super().receive(0)

    def close(self) -> list[Event]:
        self._submit(Close())
        seconds = self._options.close_seconds
        self._thread.join(min(seconds, threading.TIMEOUT_MAX))
        if self._thread.is_alive():
            _log.warning("Some envs did not close within %g s. Their threads go on.", seconds)
        return self.receive(0)

    def _post(self, messages: list[Any]) -> None:
        self._events.extend([(0, message) for message in messages])
        with contextlib.suppress(RuntimeError):  # It is released already.
            self._wakeup.release()
