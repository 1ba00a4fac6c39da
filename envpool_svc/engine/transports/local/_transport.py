"""The transport for worker processes on this machine."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from time import monotonic
from typing import Any

import numpy as np

from envpool_svc.common import size
from envpool_svc.engine.config import Options
from envpool_svc.engine.relays import OutputRelay, pipe
from envpool_svc.engine.transports._base import Event, Transport, Usage
from envpool_svc.engine.transports.local import _tree
from envpool_svc.engine.transports.local._inbox import Inbox
from envpool_svc.engine.transports.local._processes import Processes, needs_readers
from envpool_svc.errors import LimitError
from envpool_svc.process.captures import write_recipe
from envpool_svc.process.launch import Inherited
from envpool_svc.protocol import Layout, Rows, Table, Tickets, machine, segment, signals, wire
from envpool_svc.protocol.blocks import Address, Mailbox
from envpool_svc.protocol.messages import Build, Recipe, Settings, Timeouts

_SPARE_DESCRIPTORS = 24
_LEAST_WORKER_BYTES = 2 << 20
_MAX_WOKEN_PER_STEP = 16
CHECK_SECONDS = 0.05  # This is the longest sleep, after which the workers are checked for timeouts.
_STEP_WHOLE = {mode: [wire.signal(0, mode)] for mode in wire.MODES}


class Local(Transport):
    """See Transport. Workers get commands on a pipe each, and all answer on one shared pipe.

    Args:
        first_worker: the number in the pool of the first of these workers, which is 0 in every call here.
        sink: takes what the workers print, in place of this process's streams.
        wakers: descriptors that cut `receive` short when they can be read.
    """

    def __init__(
        self,
        recipe: Recipe,
        shares: Sequence[range],
        options: Options,
        first_worker: int = 0,
        sink: Callable[[str, list[str]], None] | None = None,
        wakers: Sequence[int] = (),
    ) -> None:
        captures = options.worker_output == "once"
        each = 1 + 2 * captures + needs_readers()
        machine.require_descriptors(len(shares), len(shares) * each + _SPARE_DESCRIPTORS)
        machine.require_memory(f"Starting {len(shares)} workers", len(shares) * _LEAST_WORKER_BYTES)
        self._held = recipe.envs
        self._uses_signals = signals.IS_AVAILABLE and not options.concurrent
        if options.concurrent:
            recipe = recipe._replace(concurrent=Timeouts(options.start_timeout, options.step_timeout))

        heard, replies = pipe()
        self._segment, stacks, recipe_file = (segment.anonymous_file() for _ in range(3))
        wake_file = signals.wake_file()
        self._mailbox, self._lasting_blocks = Mailbox(), list[Address]()
        self._files: list[Any] = [
            heard,
            replies,
            self._segment,
            recipe_file,
            stacks,
            wake_file,
            self._mailbox.reader,
        ]
        with open(recipe_file.fileno(), "wb", closefd=False) as file:
            write_recipe(recipe, file)
        segment.grow(self._segment.fileno(), segment.table_offset(len(shares), recipe.envs))
        inherited = Inherited(*[*(file.fileno() for file in self._files[1:]), len(shares), os.getpid()])

        self.can_record = not options.concurrent
        super().__init__(shares, Tickets(recipe.envs, inherited.segment, segment.tickets_offset(len(shares))))
        self._signals = signals.Signals(inherited.segment, wake_file.fileno(), len(shares), recipe.envs)
        self._inbox = Inbox(heard.fileno(), self._signals, self.tickets, len(shares), wakers)
        self._relay = OutputRelay(sink) if captures else None
        self._processes = Processes(
            shares, options, inherited, self._inbox, stacks, self._relay, first_worker
        )
        self._next_check = 0.0
        self._has_cpu_each = bool(signals.patience(len(shares)))

    def launch(self, worker: int) -> None:
        self._signals.cancel(self.shares[worker])  # Its predecessor's steps are sent again.
        self._processes.launch(worker)

    def allocate(self, layout: Layout) -> Table:
        offset, nbytes = segment.table_offset(len(self.shares), self._held), layout.nbytes(len(self._held))
        machine.require_memory("The shared segment", nbytes)
        try:
            segment.grow(self._segment.fileno(), offset + nbytes)
        except OSError as error:
            raise LimitError(f"The shared segment needs {size(nbytes)}: {error}") from error
        return Table.allocate(
            layout.stored, (len(self._held),), segment.map_range(self._segment.fileno(), offset, nbytes)
        )

    def step(self, rows: Rows, mode: int) -> None:
        if self._uses_signals and not any(self.pending) and (rows is None or self._is_worth_waking_all(rows)):
            self._signals.start_step(rows, mode)
            return
        for worker, envs in self.by_worker(rows).items():
            packets = _STEP_WHOLE[mode] if envs is self.shares[worker] else wire.step_packets(mode, envs)
            self._processes.current[worker].outbox.send(packets)

    def _send(self, worker: int, request: Any) -> None:
        if type(request) is Build and request.records:
            self._lasting_blocks = [request.records]
            self._mailbox.offer(self._lasting_blocks)
        elif type(request) is Settings and (collect := request.collect):
            blocks = [each for each in (collect.block, collect.job) if isinstance(each, Address)]
            self._mailbox.offer(self._lasting_blocks + blocks)
        self._processes.current[worker].outbox.send(wire.message_packets(0, request))

    def receive(self, timeout: float, max_in_flight: int = -1) -> Sequence[Event]:
        processes = self._processes
        for packet in self._inbox.wait(0 if processes.events else min(timeout, CHECK_SECONDS), max_in_flight):
            processes.on_packet(*packet)
        for outbox in list(processes.backlogged) if processes.backlogged else ():
            outbox.send()
        if (now := monotonic()) > self._next_check:
            self._next_check = now + CHECK_SECONDS
            processes.supervise(self.is_busy)
        events, processes.events = processes.events, []
        return events

    def idle(self, timeout: float, waker: int) -> None:
        if not self._processes.events:
            self._inbox.idle(timeout, waker, list(self._processes.backlogged.values()))

    def forget(self) -> None:
        self._signals.cancel(self._held)
        self._processes.forget()

    def pid(self, worker: int) -> int | None:
        return self._processes.current[worker].pid

    def whereabouts(self, worker: int) -> str:
        pid = self._processes.current[worker].pid
        return f"pid {pid}" if pid else "not yet started"

    def last_output(self, worker: int) -> str:
        process = self._processes.current[worker]
        return self._relay.tail(process.printer) if self._relay else ""

    def usage(self) -> list[Usage | None]:
        current, alive = self._processes.current, self._processes.alive
        return [_tree.usage(p.pid) if p.pid and p.sender in alive else None for p in current]

    def close(self) -> list[Event]:
        try:
            return self._processes.close(lambda: self.receive(CHECK_SECONDS), self.close_deadline)
        finally:
            if self._relay:
                self._relay.close()
            self._signals.close()
            self._mailbox.close()
            self.tickets.detach()
            for file in self._files:
                file.close()

    def _is_worth_waking_all(self, rows: np.ndarray) -> bool:
        """Whether enough envs are to step, given that a signal also wakes the workers of the others."""
        if self._has_cpu_each:
            return True
        idle = len(self._held) - self.tickets.count_in_flight()
        return len(rows) * _MAX_WOKEN_PER_STEP >= len(self._held) and len(rows) >= idle
