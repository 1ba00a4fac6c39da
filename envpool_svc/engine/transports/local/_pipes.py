"""The parent's ends of the workers' pipes, and its wait for their packets or for tickets that they finish."""

from __future__ import annotations

import io
import os
import select
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from time import perf_counter
from typing import Any

from envpool_svc.process.system import pipe
from envpool_svc.protocol import Tickets, has_spare_cpu, patience, wire
from envpool_svc.protocol.signals import Signals, fence

_LOOKS_PER_POLL = 8

_command_files: weakref.WeakSet[io.FileIO] = weakref.WeakSet()


class Inbox:
    """Waits for answers, or until one of `others` can be read.

    Attributes:
        backlogged: the command pipes that are full, with their descriptors. Room in one ends a wait too.
    """

    def __init__(
        self, replies: int, signals: Signals, tickets: Tickets, workers: int, others: Sequence[int]
    ) -> None:
        self._replies, self._signals, self._tickets, self._others = replies, signals, tickets, others
        self._patience, self._has_own_cpu = patience(workers), has_spare_cpu(workers)
        self._waited, self._was_pipe = 0.0, True
        self.backlogged: dict[CommandPipe, int] = {}
        self._poll = self.poller(*others)
        self.forget()

    def forget(self) -> None:
        """Drop half-read messages."""
        self._reader = wire.Reader()

    def poller(self, *others: int) -> Callable[[float], list[tuple[int, int]]]:
        """Return a `poll` for answers, for `others`, and for room in the pipes that are full now."""
        poller = select.poll()
        for fd in (self._replies, *others):
            poller.register(fd, select.POLLIN)
        for fd in list(self.backlogged.values()):
            poller.register(fd, select.POLLOUT)
        return poller.poll

    def wait(self, timeout: float, max_in_flight: int = -1) -> Sequence[tuple[int, Any]]:
        """Return messages once there are any, at most `max_in_flight` steps are in flight, or time is up."""
        poll = self.poller(*self._others) if self.backlogged else self._poll
        if not timeout:
            return self._read(poll(0))
        tickets, began = self._tickets, perf_counter()
        is_enough = (
            (lambda: tickets.count_in_flight() <= max_in_flight) if max_in_flight else tickets.all_done
        )
        # While the workers go on with other steps, a parent that shares a CPU with one gets it back sooner by
        # waking up than by polling.
        polls = self._waited < self._patience and (self._has_own_cpu or not max_in_flight)
        deadline = began + min(self._patience, timeout) if polls else 0.0
        events: list[tuple[int, int]] = []
        looks = 0
        while not is_enough():
            if perf_counter() > deadline:
                self._signals.wake_below[0] = max_in_flight + 1
                fence()
                events = [] if is_enough() else poll(timeout * 1000)
                self._signals.wake_below[0] = 0
                break
            # Looking at the pipe is a system call, so it is done often only if the last wait ended there.
            looks += 1
            if (self._was_pipe or not looks % _LOOKS_PER_POLL) and (events := poll(0)):
                break
            os.sched_yield()
        self._waited, self._was_pipe = perf_counter() - began, bool(events)
        return self._read(events) if events else ()

    def _read(self, events: list[tuple[int, int]]) -> Sequence[tuple[int, Any]]:
        if (self._replies, select.POLLIN) in events:
            return self._reader.feed(os.read(self._replies, wire.READ_SIZE))
        return ()


class CommandPipe:
    """The parent's end of a worker's command pipe. It writes packets in order, and never blocks.

    Packets that are sent before `open` wait for it.
    """

    def __init__(self, backlogged: dict[CommandPipe, int]) -> None:
        self.file: io.FileIO | None = None
        self._backlogged = backlogged
        self._reader: io.FileIO | None = None
        self._backlog: deque[bytes] = deque()

    def open(self, keep_reader: bool) -> io.FileIO:
        """Make the pipe, and return the worker's end."""
        theirs, self.file = pipe()
        _command_files.add(self.file)
        os.set_blocking(self.file.fileno(), False)
        if keep_reader:
            self._reader = io.FileIO(os.dup(theirs.fileno()))
        return theirs

    def send(self, packets: Iterable[bytes] = ()) -> None:
        """Queue `packets`, and write as much of the queue as the pipe takes."""
        backlog = self._backlog
        backlog.extend(packets)
        if self.file is None or self.file.closed:
            return
        fd = self.file.fileno()
        try:
            while backlog:
                os.write(fd, backlog[0])
                backlog.popleft()
        except BlockingIOError:
            self._backlogged[self] = fd
            return
        except BrokenPipeError:
            backlog.clear()  # The report of the worker's exit is on its way.
        self._backlogged.pop(self, None)

    def forget(self) -> None:
        """Drop what has not been written."""
        self._backlog.clear()

    def close(self) -> None:
        self._backlogged.pop(self, None)
        for file in filter(None, (self.file, self._reader)):
            file.close()


def _close_command_files() -> None:
    # A worker learns that the caller has died from the end of its pipe, so no fork may keep that pipe open.
    for file in list(_command_files):
        file.close()


os.register_at_fork(after_in_child=_close_command_files)
