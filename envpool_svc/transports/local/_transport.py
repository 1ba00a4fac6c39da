"""The transport for worker processes on this machine."""

from __future__ import annotations

import os
import pickle
from collections.abc import Callable, Sequence
from time import monotonic
from typing import Any

from envpool_svc.common import size
from envpool_svc.config import Options
from envpool_svc.errors import LimitError
from envpool_svc.exchange import Layout, Table, _lane, machine, wire
from envpool_svc.exchange import segment as _segment
from envpool_svc.exchange.messages import Recipe
from envpool_svc.relays import OutputRelay, pipe
from envpool_svc.transports import Event, Usage
from envpool_svc.transports.local import _tree
from envpool_svc.transports.local._inbox import CHECK_SECONDS, Inbox
from envpool_svc.transports.local._processes import Processes, needs_readers
from envpool_workers.launch import Inherited

_SPARE_DESCRIPTORS = 24
_LEAST_WORKER_BYTES = 2 << 20
_MOST_WOKEN_AN_ORDER = 16  # With fewer orders than that allows, each takes its pipe.
_STEP_WHOLE = {mode: [wire.signal(0, mode)] for mode in wire.MODES}


class Local:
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
        self.shares = shares
        self._held = recipe.envs

        heard, replies = pipe()
        self._segment, stacks, recipe_file = (_segment.anonymous_file() for _ in range(3))
        bell = _lane.bell()
        self._files = [heard, replies, self._segment, recipe_file, stacks, bell]
        with open(recipe_file.fileno(), "wb", closefd=False) as file:
            pickle.dump(recipe, file)
        _segment.grow(self._segment.fileno(), _segment.boards_size(len(shares)))
        inherited = Inherited(*[*(file.fileno() for file in self._files[1:]), len(shares), os.getpid()])

        self._lane = _lane.Lane(self._segment.fileno(), bell.fileno(), len(shares))
        self._inbox = Inbox(heard.fileno(), self._lane, len(shares), wakers)
        self.await_all = self._inbox.await_all
        self._relay = OutputRelay(sink) if captures else None
        self._processes = Processes(
            shares, options, inherited, self._inbox, stacks, self._relay, first_worker
        )
        self._next_check = 0.0

    def launch(self, worker: int) -> None:
        self._processes.launch(worker)

    def allocate(self, layout: Layout) -> Table:
        offset, nbytes = _segment.boards_size(len(self.shares)), layout.nbytes(len(self._held))
        machine.require_memory("The shared segment", nbytes)
        try:
            _segment.grow(self._segment.fileno(), offset + nbytes)
        except OSError as error:
            raise LimitError(f"The shared segment needs {size(nbytes)}: {error}") from error
        return Table.allocate(
            layout.stored, (len(self._held),), _segment.map_range(self._segment.fileno(), offset, nbytes)
        )

    def step(self, worker: int, mode: int, envs: Sequence[int]) -> None:
        is_whole = len(envs) == len(self.shares[worker])
        self._processes.current[worker].outbox.send(
            _STEP_WHOLE[mode] if is_whole else wire.step_packets(mode, envs)
        )

    def step_idle(self, workers: Sequence[int] | None, mode: int, owed: Sequence[Any]) -> None:
        inbox, has_lane = self._inbox, _lane.IS_AVAILABLE and len(self._processes.alive) == len(self.shares)
        if has_lane and workers is None:
            inbox.riding = inbox.everyone
            self._lane.post(mode)
        elif has_lane and workers and self._is_worth_the_bell(len(workers), owed):
            inbox.riding = inbox.riding.union(workers)
            self._lane.post(mode, workers)
        else:
            for worker in range(len(self.shares)) if workers is None else workers:
                self.step(worker, mode, self.shares[worker])

    def send(self, worker: int, message: Any) -> None:
        self._processes.current[worker].outbox.send(wire.message_packets(0, message))

    def receive(self, timeout: float, owed: Sequence[Any], wanted: int = 1) -> list[Event]:
        processes, inbox = self._processes, self._inbox
        events = processes.events
        packets = inbox.wait(0 if events else min(timeout, CHECK_SECONDS), wanted)
        for sender, kind, payload in packets:
            process = processes.alive.get(sender)
            if process and process.worker in inbox.riding and inbox.hear(process.worker, kind == wire.DONE):
                events.append((process.worker, None))
            if kind == wire.DONE and process:
                process.is_built = True
                events.append((process.worker, None))
            elif kind == wire.MESSAGE:
                processes.on_message(sender, process, pickle.loads(payload))
        if inbox.riding:
            finished = sorted(inbox.quiet_workers(), key=processes.finished_at)
            events += [(worker, None) for worker in finished]
        for outbox in list(processes.backlogged) if processes.backlogged else ():
            outbox.send()
        if (now := monotonic()) > self._next_check:
            self._next_check = now + CHECK_SECONDS
            processes.supervise(now, owed)
        processes.events = []
        return events

    def forget(self) -> None:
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
            return self._processes.close(lambda: self.receive(CHECK_SECONDS, ()))
        finally:
            if self._relay:
                self._relay.close()
            self._lane.memory.close()
            for file in self._files:
                file.close()

    def _is_worth_the_bell(self, ordered: int, owed: Sequence[Any]) -> bool:
        """The bell also wakes each worker that has no order, at once or at the end of its step."""
        return ordered * _MOST_WOKEN_AN_ORDER >= len(owed) and ordered >= len(owed) - sum(map(bool, owed))
