"""What the engine needs from the place where its workers run: this machine, this process, or Ray."""

from __future__ import annotations

import abc
import math
import mmap
import os
import select
import socket
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import psutil

from envpool_svc.protocol import Layout, Rows, Table, Tickets
from envpool_svc.protocol.machine import require_memory

_POLL_SECONDS = 0.002

Event = tuple[int, Any]
"""A worker, and what it sent: one of `messages`, a Death, or None when it has finished a request."""


class Usage(NamedTuple):
    node: str
    cpu_seconds: float
    memory_bytes: int  # The proportional set size, where the system has it.


class Death(NamedTuple):
    """The end of a worker. It is the last event from that process."""

    cause: str  # Such as "was killed by SIGSEGV".
    advice: str
    phase: str = ""
    env: int | None = None
    stack: str = ""
    timed_out: bool = False
    status: int | None = None  # An exit code, or a negated signal number.
    crash: Any = None  # What `record_crashes` has kept, which the supervisor fills in.


@dataclass
class WorkerProcess:
    """One launch of a worker."""

    serial: int = 0  # Tells this process's events from those of the worker's earlier processes.
    pid: int | None = None
    node: str = ""  # These two are known only on a cluster.
    last_output: str = ""
    death: Death | None = None

    @property
    def whereabouts(self) -> str:
        """How errors name the process, such as `pid 4711`."""
        if self.pid == os.getpid() and not self.node:
            return "this process"
        name = f"pid {self.pid}" if self.pid else "not yet started"
        return f"{name} on node {self.node}" if self.node else name


class Transport(abc.ABC):
    """Runs workers, each with one share of the envs. Each carries out its steps and requests in order.

    Attributes:
        worker_of: the worker of each env in `shares`.
        processes: each worker's latest launch.
        tickets: a transport finishes those of a step itself, or leaves that to whoever reads `Stepped`.
        pending: for each worker, its unfinished requests, oldest first. Whoever reads events removes them.
        close_deadline: the `monotonic` time at which `close` ends the workers, if a caller has set one.
    """

    is_remote = False  # Whether workers may be on other machines, where this one's memory is out of reach.
    can_record = False  # Whether the workers can record the parent's steps in a rollout's block.

    def __init__(self, shares: Sequence[range], tickets: Tickets) -> None:
        self.shares, self.tickets = shares, tickets
        self.close_deadline = math.inf
        self.pending: list[deque[Any]] = [deque() for _ in shares]
        self.worker_of: list[int] = np.arange(len(shares)).repeat(list(map(len, shares))).tolist()
        self.processes: Sequence[WorkerProcess] = [WorkerProcess() for _ in shares]
        self._events: list[Event] = []  # What the next `receive` returns.
        self._starts = np.array([share.start for share in shares] + [shares[-1].stop])

    def is_busy(self, worker: int) -> bool:
        """Whether a worker has a step or a request to finish."""
        return bool(self.pending[worker]) or self.tickets.is_busy(self.shares[worker])

    def by_worker(self, rows: Rows) -> dict[int, Sequence[int]]:
        """Return `rows` by worker, and in order, which keeps runs repeatable. A whole share is its range."""
        if rows is None:
            return dict(enumerate(self.shares))
        ordered = np.sort(rows)
        cuts = ordered.searchsorted(self._starts)
        workers, edges = (cuts[1:] != cuts[:-1]).nonzero()[0].tolist(), cuts.tolist()
        groups: dict[int, Sequence[int]] = {}
        for worker in workers:
            share, first, end = self.shares[worker], edges[worker], edges[worker + 1]
            groups[worker] = share if end - first == len(share) else ordered[first:end].tolist()
        return groups

    def request(self, worker: int, request: Any) -> None:
        """Send a worker a request from `messages`. This never blocks."""
        self.pending[worker].append(request)
        self._send(worker, request)

    def idle(self, timeout: float, waker: int) -> None:
        """Sleep until `receive` may have events, or the descriptor `waker` can be read. It needs no lock."""
        if not self._events:
            poller = select.poll()
            poller.register(waker, select.POLLIN)
            poller.poll(min(timeout, _POLL_SECONDS) * 1000)

    def allocate(self, layout: Layout) -> Table:
        """Return the table. An env's row is up to date whenever its step or request has finished."""
        size = layout.nbytes(layout.num_envs)
        require_memory("The schema", size)
        return Table.allocate(layout.stored, (layout.num_envs,), mmap.mmap(-1, size, mmap.MAP_PRIVATE))

    def forget(self) -> None:
        """Drop half-sent and half-read messages after an interrupt, and report the dead again."""
        self._events = self.deaths()

    def deaths(self) -> list[Event]:
        """Return the last event of each worker that has died and has not been launched again."""
        return [(worker, each.death) for worker, each in enumerate(self.processes) if each.death]

    def last_output(self, worker: int) -> str:
        """Return the last lines that a worker printed, if they are captured."""
        return self.processes[worker].last_output

    @abc.abstractmethod
    def _send(self, worker: int, request: Any) -> None: ...

    @abc.abstractmethod
    def launch(self, worker: int, pause: float) -> None:
        """Start a worker after `pause` seconds, in place of any earlier one. It may be sent work at once."""

    @abc.abstractmethod
    def step(self, rows: Rows, mode: int) -> None:
        """Have envs step, with the actions in the table. Their tickets have been issued."""

    @abc.abstractmethod
    def receive(self, timeout: float, max_in_flight: int = -1) -> Sequence[Event]:
        """Return the events so far, and watch the busy workers for timeouts.

        It first waits, for at most `timeout` seconds, until there is an event or no more than
        `max_in_flight` steps are in flight. It may return early.
        """

    @abc.abstractmethod
    def usage(self) -> list[Usage | None]:
        """Return what each worker uses, or None for one that is not running."""

    @abc.abstractmethod
    def close(self) -> Sequence[Event]:
        """End all workers, within a bounded time, and return their last events."""


def usage_of(pid: int) -> Usage | None:
    """Return what a process on this machine uses, or None if it has ended."""
    try:
        process = psutil.Process(pid)
        times, memory = process.cpu_times(), process.memory_full_info()
    except psutil.Error:
        return None
    return Usage(socket.gethostname(), times.user + times.system, getattr(memory, "pss", memory.uss))
