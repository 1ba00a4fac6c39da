"""The transport for `num_workers=0`: the workers' own step loop, run in the caller's process."""

from __future__ import annotations

import os
from collections.abc import Callable
from time import perf_counter
from typing import Any

from envpool_svc.common import unpickle
from envpool_svc.engine.transports._base import Event, Transport, Usage
from envpool_svc.engine.transports.local import usage
from envpool_svc.protocol import Layout, Rows, Table, Tickets, segment
from envpool_svc.protocol.machine import require_memory
from envpool_svc.protocol.messages import Close, Stepped
from envpool_svc.runner.factories import Factories
from envpool_svc.runner.stepping import Runner


class InProcess(Transport):
    """One share with every env. A step or request is carried out as it is sent."""

    def __init__(self, factories: Factories, num_envs: int, worker_init: Callable[[], object] | None) -> None:
        super().__init__([range(num_envs)], Tickets(range(num_envs)))
        self._finish_all = self.tickets.finisher(self.shares[0])
        self._events: list[Event] = []
        self._table = Table()
        status = memoryview(bytearray(segment.STATUS_BYTES)).cast("d")
        prepare = worker_init or (lambda: None)
        self._runner = Runner(factories, status, self._emit, self._map_table, prepare, load=unpickle)

    def launch(self, worker: int) -> None:
        pass

    def allocate(self, layout: Layout) -> Table:
        size = layout.nbytes(layout.num_envs)
        require_memory("The schema", size)
        self._table = Table.allocate(layout.stored, (layout.num_envs,), bytearray(size))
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
        events, self._events = self._events, []
        return events

    def idle(self, timeout: float, waker: int) -> None:
        if not self._events:
            super().idle(timeout, waker)

    def forget(self) -> None:
        self._events = []

    def pid(self, worker: int) -> int | None:
        return os.getpid()

    def whereabouts(self, worker: int) -> str:
        return "this process"

    def last_output(self, worker: int) -> str:
        return ""

    def usage(self) -> list[Usage | None]:
        return [usage(os.getpid())]

    def close(self) -> list[Event]:
        self._runner.handle(Close())
        return self.receive(0)

    def _emit(self, message: Any) -> None:
        self._events.append((0, message))

    def _map_table(self, layout: Layout, envs: range) -> Table:
        return self._table.part(slice(None))
