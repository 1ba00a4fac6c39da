"""The transport for `num_workers=0`: the workers' own step loop, run in the caller's process."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import Any

from envpool_svc.common import unpickle
from envpool_svc.exchange import Layout, Table
from envpool_svc.exchange import segment as _segment
from envpool_svc.exchange.machine import require_memory
from envpool_svc.exchange.messages import Close
from envpool_svc.transports import Event, Usage
from envpool_svc.transports.local._tree import usage
from envpool_workers.factories import Factories
from envpool_workers.stepping import Runner


class InProcess:
    """One share with every env. A command is carried out as it is sent."""

    def __init__(self, factories: Factories, num_envs: int, worker_init: Callable[[], object] | None) -> None:
        self.shares: Sequence[range] = [range(num_envs)]
        self._events: list[Event] = []
        self._columns = Table()
        board = memoryview(bytearray(_segment.BOARD_BYTES)).cast("d")
        prepare = worker_init or (lambda: None)
        self._runner = Runner(factories, board, self._emit, self._map_columns, prepare, load=unpickle)

    def launch(self, worker: int) -> None:
        pass

    def allocate(self, layout: Layout) -> Table:
        size = layout.nbytes(layout.num_envs)
        require_memory("The schema", size)
        self._columns = Table.allocate(layout.stored, (layout.num_envs,), bytearray(size))
        return self._columns

    def step(self, worker: int, mode: int, envs: Sequence[int]) -> None:
        self._runner.step(mode, envs)
        self._emit(None)

    def step_idle(self, workers: Sequence[int] | None, mode: int, owed: Sequence[Any]) -> None:
        if workers is None or workers:
            self._runner.step(mode)
            self._events.append((0, None))

    def await_all(self) -> bool:
        if is_quiet := len(self._events) == 1:
            self._events.clear()
        return is_quiet

    def send(self, worker: int, message: Any) -> None:
        self._runner.handle(message)
        self._emit(None)

    def receive(self, timeout: float, owed: Sequence[Any], wanted: int = 1) -> list[Event]:
        events, self._events = self._events, []
        return events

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
        return self.receive(0, ())

    def _emit(self, message: Any) -> None:
        self._events.append((0, message))

    def _map_columns(self, layout: Layout, envs: range) -> Table:
        return self._columns.part(slice(None))
